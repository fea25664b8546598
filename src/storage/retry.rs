//! The one place where lakesnap repeats a request.
//!
//! `object_store` retries most passing faults, but not a connection that breaks under a conditional PUT or in the middle
//! of a reply. Repeating either is safe: a commit that meets its own write reads it back.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use object_store::client::{HttpError, HttpErrorKind};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

const PAUSES_MS: [u64; 4] = [0, 50, 200, 800];
/// What `object_store` has already retried when it gives up on a request that is safe to repeat.
const RETRIED_BELOW: &[HttpErrorKind] = &[HttpErrorKind::Connect, HttpErrorKind::Timeout];

/// A store that repeats a request whose connection broke. The [client](super::http) has a reply whole, or fails.
#[derive(Clone, Debug)]
pub struct Reconnecting {
    pub inner: Arc<dyn ObjectStore>,
    has_failed: Arc<AtomicBool>,
}

/// How the connection failed, if that is what `error` is about.
pub fn connection_fault(error: &(dyn std::error::Error + 'static)) -> Option<HttpErrorKind> {
    let mut causes = std::iter::successors(Some(error), |cause| cause.source());
    causes.find_map(|cause| cause.downcast_ref().map(HttpError::kind))
}

impl Reconnecting {
    pub fn new(inner: Arc<dyn ObjectStore>) -> Self {
        Self { inner, has_failed: Arc::default() }
    }

    /// Whether a request has failed for good, for any reason but a missing object.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// Makes a request of the same store that [`ObjectStore`] has no call for. It must be safe to repeat.
    pub async fn repeating<T, F: Future<Output = Result<T>>>(&self, call: impl Fn() -> F) -> Result<T> {
        self.request(RETRIED_BELOW, call).await
    }

    async fn request<T, F>(&self, retried_below: &[HttpErrorKind], call: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut pauses = PAUSES_MS.into_iter();
        loop {
            let error = match call().await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            let is_broken = connection_fault(&error).is_some_and(|kind| !retried_below.contains(&kind));
            let Some(pause) = pauses.next().filter(|_| is_broken) else {
                self.has_failed.fetch_or(!matches!(error, object_store::Error::NotFound { .. }), Relaxed);
                return Err(error);
            };
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
    }

    fn listing(
        &self,
        list: impl Fn(&dyn ObjectStore) -> BoxStream<'static, Result<ObjectMeta>> + Send + Sync + 'static,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        let store = self.clone();
        let whole = async move { store.request(RETRIED_BELOW, || list(&store.inner).try_collect::<Vec<_>>()).await };
        whole.map_ok(|objects| stream::iter(objects).map(Ok)).try_flatten_stream().boxed()
    }
}

impl fmt::Display for Reconnecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.inner, f)
    }
}

#[async_trait::async_trait]
impl ObjectStore for Reconnecting {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let retried_below = if options.mode == PutMode::Overwrite { RETRIED_BELOW } else { &[HttpErrorKind::Connect] };
        self.request(retried_below, || self.inner.put_opts(path, payload.clone(), options.clone())).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.request(RETRIED_BELOW, || self.inner.get_opts(path, options.clone())).await
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.request(RETRIED_BELOW, || self.inner.get_ranges(path, ranges)).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Path| {
            let store = store.clone();
            async move { store.request(RETRIED_BELOW, || store.inner.delete(&path)).await.map(|()| path.clone()) }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let prefix = prefix.cloned();
        self.listing(move |store| store.list(prefix.as_ref()))
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        let prefix = prefix.cloned();
        let offset = offset.clone();
        self.listing(move |store| store.list_with_offset(prefix.as_ref(), &offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.request(RETRIED_BELOW, || self.inner.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}
