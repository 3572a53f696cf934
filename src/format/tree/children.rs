//! The children of a folder, which copies of a tree share until one copy changes them.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use bstr::BString;

use super::Node;

type Map = BTreeMap<BString, Node>;

#[derive(Clone, Debug, Default)]
pub struct Children(Option<Arc<Map>>);

impl Children {
    pub(super) fn make_mut(&mut self) -> &mut Map {
        Arc::make_mut(self.0.get_or_insert_default())
    }

    /// Whether both are the same map, in which case nothing beneath them differs.
    pub(super) fn is_shared_with(&self, other: &Self) -> bool {
        std::ptr::eq::<Map>(&raw const **self, &raw const **other)
    }
}

impl Deref for Children {
    type Target = Map;

    fn deref(&self) -> &Map {
        static EMPTY: Map = Map::new();
        self.0.as_deref().unwrap_or(&EMPTY)
    }
}
