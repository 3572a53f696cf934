//! Reads the lists that a registry sends in pages: a repository's tags, and a manifest's referrers.

use anyhow::{Context, Result, bail};
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::LINK;
use serde::Deserialize;
use url::Url;

use super::error_response::ErrorResponse;
use super::requests::Reply;
use super::{Repository, read_json};

/// A list whose links lead in a circle must end too.
const MAX_PAGES: usize = 2000;
const MAX_LIST_SIZE: usize = 64 << 20;

#[derive(Deserialize)]
struct TagList {
    tags: Option<Vec<String>>,
}

impl Repository<'_> {
    /// Returns `None` if the registry refuses, as ECR does to a role that may only push and pull.
    pub fn tags(&self) -> Result<Option<Vec<String>>> {
        let Ok(pages) = self.pages("tags/list")? else { return Ok(None) };
        let mut tags = Vec::new();
        for page in pages {
            let list: TagList =
                serde_json::from_slice(&page).context("the registry's list of tags is damaged")?;
            tags.extend(list.tags.unwrap_or_default());
        }
        Ok(Some(tags))
    }

    /// Only a refusal of the first page is returned as one, since it may mean that there is no such list.
    pub(super) fn pages(&self, path: &str) -> Result<Reply<Vec<Vec<u8>>>> {
        let session = self.session()?;
        let mut url = session.endpoint.url(path);
        let mut pages = Vec::new();
        let mut size = 0;
        while pages.len() < MAX_PAGES && size < MAX_LIST_SIZE {
            let page = self.retry(|| {
                let response = session.send(&url, |client, url| Ok(client.get(url)))?;
                match response.status() {
                    StatusCode::OK => Ok(Ok((next_page(&response)?, read_json(response)?))),
                    _ if pages.is_empty() => Ok(Err(ErrorResponse::from_response(response))),
                    _ => Err(ErrorResponse::from_response(response).into()),
                }
            })?;
            let (next, json) = match page {
                Ok(page) => page,
                Err(refusal) => return Ok(Err(refusal)),
            };
            size += json.len();
            pages.push(json);
            let Some(next) = next else { return Ok(Ok(pages)) };
            url = next;
        }
        bail!("the registry's list `{path}` does not end")
    }
}

/// Reads a header such as `Link: </v2/app/tags/list?last=b>; rel="next"`.
fn next_page(response: &Response) -> Result<Option<Url>> {
    let headers = response.headers().get_all(LINK).iter().filter_map(|value| value.to_str().ok());
    let mut links =
        headers.flat_map(|header| header.split('<')).filter_map(|link| link.split_once('>'));
    let next = links.find(|(_, parameters)| parameters.replace('"', "").contains("rel=next"));
    let url = next.map(|(target, _)| response.url().join(target));
    url.transpose().context("the registry's link to the next page is damaged")
}
