//! An object store that shows each call to a hook, which may fail it or run something else first.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartId, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;

#[derive(Clone, Debug)]
pub struct Call {
    /// Counts from 0.
    pub number: usize,
    pub verb: &'static str,
    pub path: String,
    pub range: Option<object_store::GetRange>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Succeed,
    Fail,
    /// The call takes effect, and its reply is lost.
    LoseReply,
    /// The reply is lost, and the client's own retry is what answers.
    Repeat,
    IgnoreCondition,
}

#[derive(Clone)]
pub struct FaultyStore {
    inner: Arc<InMemory>,
    calls: Arc<AtomicUsize>,
    hook: Option<Arc<dyn Fn(Call) -> Fate + Send + Sync>>,
    /// The parts of unfinished uploads. `InMemory` loses those that arrive out of order.
    parts: Arc<Mutex<BTreeMap<(MultipartId, usize), PutPayload>>>,
}

impl FaultyStore {
    pub fn new(inner: &Arc<InMemory>, hook: impl Fn(Call) -> Fate + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { hook: Some(Arc::new(hook)), ..Self::clone(&Self::sound(inner)) })
    }

    /// One on which every call succeeds.
    pub fn sound(inner: &Arc<InMemory>) -> Arc<Self> {
        Arc::new(Self { inner: inner.clone(), calls: Arc::default(), hook: None, parts: Arc::default() })
    }

    pub fn calls(&self) -> usize {
        self.calls.load(Ordering::SeqCst)
    }

    async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        verb: &'static str,
        path: Option<&Path>,
        range: Option<object_store::GetRange>,
        run: impl Fn(Fate) -> F,
    ) -> Result<T> {
        let number = self.calls.fetch_add(1, Ordering::SeqCst);
        let Some(hook) = self.hook.clone() else { return run(Fate::Succeed).await };
        let call = Call { number, verb, path: path.map(Path::to_string).unwrap_or_default(), range };
        let (sender, receiver) = futures::channel::oneshot::channel();
        // The hook may run a whole command, which must not happen on the runtime's threads.
        std::thread::spawn(move || sender.send(hook(call)));
        let fate = receiver.await.unwrap();
        if matches!(fate, Fate::LoseReply | Fate::Repeat) {
            drop(run(fate).await);
        }
        match fate {
            Fate::Fail | Fate::LoseReply => {
                Err(object_store::Error::Generic { store: "test", source: "injected fault".into() })
            }
            _ => run(fate).await,
        }
    }
}

impl fmt::Debug for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FaultyStore")
    }
}

impl fmt::Display for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[async_trait::async_trait]
impl ObjectStore for FaultyStore {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let options = |fate| if fate == Fate::IgnoreCondition { PutMode::Overwrite.into() } else { options.clone() };
        self.call("put", Some(path), None, |fate| self.inner.put_opts(path, payload.clone(), options(fate))).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.call("put", Some(path), None, |_| self.inner.put_multipart_opts(path, options.clone())).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let verb = if options.head { "head" } else { "get" };
        self.call(verb, Some(path), options.range.clone(), |_| self.inner.get_opts(path, options.clone())).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Path| {
            let store = store.clone();
            async move {
                store.call("delete", Some(&path), None, |_| store.inner.delete(&path)).await.map(|()| path.clone())
            }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let store = self.clone();
        let prefix = prefix.cloned();
        let listing = async move {
            store.call("list", prefix.as_ref(), None, |_| async { Ok(store.inner.list(prefix.as_ref())) }).await
        };
        stream::once(listing).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.call("list", prefix, None, |_| self.inner.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.call("copy", Some(to), None, |_| self.inner.copy_opts(from, to, options.clone())).await
    }
}

#[async_trait::async_trait]
impl MultipartStore for FaultyStore {
    async fn create_multipart(&self, path: &Path) -> Result<MultipartId> {
        self.call("put", Some(path), None, |_| async { Ok(uuid::Uuid::new_v4().to_string()) }).await
    }

    async fn put_part(&self, path: &Path, id: &MultipartId, index: usize, payload: PutPayload) -> Result<PartId> {
        let put = |_| async {
            self.parts.lock().insert((id.clone(), index), payload.clone());
            Ok(PartId { content_id: index.to_string() })
        };
        self.call("put", Some(path), None, put).await
    }

    async fn complete_multipart(&self, path: &Path, id: &MultipartId, parts: Vec<PartId>) -> Result<PutResult> {
        let take = |part: &PartId| self.parts.lock().remove(&(id.clone(), part.content_id.parse().unwrap())).unwrap();
        self.put(path, parts.iter().flat_map(take).collect()).await
    }

    async fn abort_multipart(&self, _: &Path, id: &MultipartId) -> Result<()> {
        self.parts.lock().retain(|(upload, _), _| upload != id);
        Ok(())
    }
}
