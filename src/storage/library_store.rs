//! A folder as the Delta libraries want it, and what their failures mean.

use std::fmt::Display;
use std::sync::Arc;

use object_store::ObjectStore;
use object_store::path::Path;
use object_store::prefix::PrefixStore;

use super::retry::Reconnecting;
use super::{StorePath, without_secrets};
use crate::model::{Error, Result};

pub struct LibraryStore {
    /// The root of the folder's store.
    pub root: Arc<dyn ObjectStore>,
    pub url: url::Url,
    /// The libraries turn a store's errors into text, so only this knows that there was one.
    requests: Reconnecting,
}

impl LibraryStore {
    pub fn new(folder: &StorePath) -> Result<Self> {
        let (store, mut url) = folder.store.for_library(&folder.key)?;
        let requests = Reconnecting::new(store);
        let mut root: Arc<dyn ObjectStore> = Arc::new(requests.clone());
        // The Delta kernel decodes listed names twice, so it must not see a folder with `%` in its name.
        if url.path().contains("%25") {
            root = Arc::new(PrefixStore::new(root, Path::from_url_path(url.path()).map_err(Error::config)?));
            url.set_path("/");
        }
        Ok(Self { root, url, requests })
    }

    /// Tells a store that failed a library, where trying again may help, from something that cannot be read.
    pub fn failure(&self, what: impl Display, error: &dyn Display) -> Error {
        let cause = without_secrets(error.to_string().lines().next().unwrap_or_default());
        let message = format!("cannot read {what}: {cause}");
        if self.requests.has_failed() { Error::storage(message) } else { Error::refused(message) }
    }
}
