//! `verify`: builds again, and compares.

mod carried_recipes;
