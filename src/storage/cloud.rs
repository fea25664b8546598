//! Any `object_store` as a [`Store`].

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::client::HttpErrorKind;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

use super::ranged_copy::RangedCopy;
use super::retry::{Reconnecting, connection_fault};
use super::single_delete::SingleDelete;
use super::upload::CloudUpload;
use super::window::Slot;
use super::{Budget, Children, Fetched, ObjectVersion, Store, Upload, changed_while_read};
use crate::model::{Error, Result};
use crate::runtime::block_on;

#[derive(Clone)]
pub struct Cloud {
    pub store: Reconnecting,
    /// The same store.
    pub multipart: Arc<dyn MultipartStore>,
    /// `s3://bucket/`.
    pub prefix: String,
    /// For a store whose deletes go through a batch API.
    pub single_delete: Option<Arc<SingleDelete>>,
    pub ranged_copy: Option<Arc<RangedCopy>>,
}

impl Cloud {
    pub fn new(store: Arc<impl ObjectStore + MultipartStore>, prefix: &str) -> Self {
        Self {
            store: Reconnecting::new(store.clone()),
            multipart: store,
            prefix: prefix.to_owned(),
            single_delete: None,
            ranged_copy: None,
        }
    }

    pub fn path(&self, key: &str) -> Result<Path> {
        Path::parse(key)
            .map_err(|error| Error::config(format!("{}{key} is not a valid location: {error}", self.prefix)))
    }

    pub fn failed(&self, action: &str, key: &str, error: &(dyn std::error::Error + 'static)) -> Error {
        let mut cause = error.to_string();
        if let Some(root) = std::iter::successors(error.source(), |e| e.source()).last().map(ToString::to_string)
            && !cause.contains(&root)
        {
            cause = format!("{cause}: {root}");
        }
        // `object_store` keeps the reply of the store only as text.
        let code = cause.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>")).map(|(code, _)| code);
        let failure = |cause: &str| Error::storage(format!("cannot {action} {}{key}: {cause}", self.prefix));
        match code {
            Some(code @ ("SignatureDoesNotMatch" | "InvalidAccessKeyId" | "ExpiredToken" | "AccessDenied")) => {
                failure(&format!("the store answers `{code}`")).hint("check the credentials, and what they may do")
            }
            Some("NoSuchBucket") => {
                failure("the store answers `NoSuchBucket`").hint("check the bucket's name and the endpoint")
            }
            _ if connection_fault(error) == Some(HttpErrorKind::Timeout) => failure(&super::without_secrets(&cause))
                .hint("if the store is only slow, wait longer for it with `timeout: 5m` under `storage_options`"),
            _ => failure(&super::without_secrets(&cause)),
        }
    }

    pub async fn fetch(
        &self,
        key: &str,
        version: &ObjectVersion,
        range: Range<u64>,
        slot: Option<Slot>,
    ) -> Result<Fetched> {
        let path = self.path(key)?;
        let if_match = Some(version.etag.clone()).filter(|etag| !etag.is_empty());
        let mut options = GetOptions { if_match, range: Some(range.into()), ..GetOptions::default() };
        slot.into_iter().for_each(|slot| _ = options.extensions.insert(slot));
        let fetched = async {
            let reply = self.store.get_opts(&path, options).await?;
            let found = version_of(reply.meta.clone());
            Ok((reply.bytes().await?, found))
        };
        // Some stores ignore `If-Match`.
        let is_same = |found: &ObjectVersion| {
            let [etag, wanted] = [found, version].map(|version| version.etag.trim_matches('"'));
            found.size == version.size && (etag.is_empty() || wanted.is_empty() || etag == wanted)
        };
        match fetched.await {
            Ok((bytes, found)) if is_same(&found) => Ok((bytes, found)),
            Ok(_) | Err(object_store::Error::NotFound { .. } | object_store::Error::Precondition { .. }) => {
                Err(changed_while_read(format_args!("{}{key}", self.prefix)))
            }
            Err(error) => Err(self.failed("read", key, &error)),
        }
    }

    fn unless_missing<T>(&self, action: &str, key: &str, result: object_store::Result<T>) -> Result<Option<T>> {
        match result {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            result => result.map(Some).map_err(|error| self.failed(action, key, &error)),
        }
    }
}

fn version_of(meta: ObjectMeta) -> ObjectVersion {
    ObjectVersion {
        size: meta.size,
        etag: meta.e_tag.unwrap_or_default(),
        modified: meta.last_modified.timestamp_micros(),
    }
}

fn relative(folder: &str, path: &Path) -> String {
    path.as_ref().get(folder.len()..).unwrap_or_default().trim_start_matches('/').to_owned()
}

fn named(folder: &str, objects: Vec<ObjectMeta>) -> Vec<(String, ObjectVersion)> {
    let files = objects.into_iter().map(|meta| (relative(folder, &meta.location), version_of(meta)));
    files.filter(|(name, _)| !name.is_empty()).collect()
}

impl Store for Cloud {
    fn prefix(&self) -> &str {
        &self.prefix
    }

    fn is_local(&self) -> bool {
        false
    }

    fn head(&self, key: &str) -> Result<Option<ObjectVersion>> {
        if key.is_empty() {
            return Ok(None);
        }
        let path = self.path(key)?;
        Ok(self.unless_missing("read", key, block_on(self.store.head(&path)))?.map(version_of))
    }

    fn children(&self, key: &str) -> Result<Children> {
        let folder = self.path(key)?;
        let listed = block_on(self.store.list_with_delimiter(Some(&folder)));
        let listed = listed.map_err(|error| self.failed("list", key, &error))?;
        let folders = listed.common_prefixes.iter().map(|folder| relative(key, folder)).collect();
        Ok(Children { folders, files: named(key, listed.objects) })
    }

    fn descendants(&self, key: &str) -> Result<Vec<(String, ObjectVersion)>> {
        let folder = self.path(key)?;
        let listed = block_on(self.store.list(Some(&folder)).try_collect());
        Ok(named(key, listed.map_err(|error| self.failed("list", key, &error))?))
    }

    fn read(&self, key: &str, version: &ObjectVersion, range: Range<u64>, slot: Option<Slot>) -> Result<Fetched> {
        block_on(self.fetch(key, version, range, slot))
    }

    fn read_all(&self, key: &str) -> Result<Option<Bytes>> {
        let path = self.path(key)?;
        self.unless_missing("read", key, block_on(async { self.store.get(&path).await?.bytes().await }))
    }

    fn create(&self, key: &str, budget: &Budget) -> Result<Box<dyn Upload>> {
        Ok(Box::new(CloudUpload::new(self.clone(), self.path(key)?, budget.uploads())))
    }

    fn put_new(&self, key: &str, bytes: Bytes) -> Result<bool> {
        let path = self.path(key)?;
        match block_on(self.store.put_opts(&path, bytes.into(), PutMode::Create.into())) {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. }) => Ok(false),
            Err(error) => Err(self.failed("write", key, &error)),
        }
    }

    fn replace(&self, key: &str, bytes: Bytes) -> Result<()> {
        let path = self.path(key)?;
        block_on(self.store.put(&path, bytes.into())).map(drop).map_err(|error| self.failed("write", key, &error))
    }

    fn delete(&self, key: &str) -> Result<()> {
        let path = self.path(key)?;
        let deleted = self.unless_missing("delete", key, block_on(self.store.delete(&path)));
        match (deleted, &self.single_delete) {
            (Err(_), Some(single)) if block_on(single.delete(&path)) => Ok(()),
            (deleted, _) => deleted.map(drop),
        }
    }

    fn sync_folder(&self, _key: &str) -> Result<()> {
        Ok(())
    }

    fn for_library(&self, key: &str) -> Result<(Arc<dyn ObjectStore>, url::Url)> {
        let invalid = || Error::config(format!("{}{key} is not a valid URL", self.prefix));
        let mut url = url::Url::parse(&self.prefix).map_err(|_| invalid())?;
        url.path_segments_mut().map_err(|()| invalid())?.pop_if_empty().extend(key.split_terminator('/')).push("");
        Ok((self.store.inner.clone(), url))
    }
}
