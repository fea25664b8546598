//! Writing a file to an object store: in one request if it is small, and otherwise in parts, which go on in the background.
//!
//! `object_store`'s own writers cannot copy a part, nor abort an upload once a part has failed, and its parts would be
//! billed unseen.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use object_store::multipart::PartId;
use object_store::path::Path;
use object_store::{MultipartId, ObjectStoreExt};
use tokio::task::JoinSet;

use super::cloud::Cloud;
use super::ranged_copy::{CopiedPart, RangedCopy};
use super::window::{Slot, Window};
use super::{Object, Store, SyncHandle, Upload};
use crate::model::{Error, Result};
use crate::runtime::{block_on, spawn_io};

/// S3 takes no smaller part, except as the last.
const PART_BYTES: usize = 5 << 20;
/// A longer range is copied in several parts at once, as a store copies one no faster than it serves one download.
const COPIED_PART_BYTES: u64 = 8 << 20;

pub struct CloudUpload {
    target: Target,
    /// The part that is being filled.
    buffer: Vec<u8>,
    /// Present from the first part on.
    multipart: Option<Multipart>,
    /// A file that has lost a part must never be completed, so one failure ends the upload.
    failure: Option<Error>,
}

#[derive(Clone)]
struct Target {
    cloud: Cloud,
    path: Path,
    window: Window,
}

/// An upload in parts, which is aborted if it is dropped before it is complete.
struct Multipart {
    target: Target,
    id: Shared<BoxFuture<'static, Result<MultipartId>>>,
    in_flight: JoinSet<Result<(usize, PartId)>>,
    done: Vec<(usize, PartId)>,
    bytes: u64,
    has_copies: bool,
    is_complete: bool,
}

impl CloudUpload {
    pub fn new(cloud: Cloud, path: Path, window: &Window) -> Self {
        let target = Target { cloud, path, window: window.clone() };
        Self { target, buffer: Vec::new(), multipart: None, failure: None }
    }

    fn in_parts(&mut self, step: impl AsyncFnOnce(&mut Multipart) -> Result<()>) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let done = block_on(async { step(self.multipart.get_or_insert_with(|| Multipart::new(&self.target))).await });
        done.inspect_err(|error| self.failure = Some(error.clone()))
    }

    fn send_buffer(&mut self) -> Result<()> {
        let bytes = Bytes::from(std::mem::take(&mut self.buffer));
        self.in_parts(async |multipart| multipart.send(bytes).await)
    }

    fn ranged_copy(&self, source: &Object) -> Option<&Arc<RangedCopy>> {
        let cloud = &self.target.cloud;
        let is_in_reach = source.place.store.prefix() == cloud.prefix && !source.version.etag.is_empty();
        cloud.ranged_copy.as_ref().filter(|copy| is_in_reach && !copy.is_refused())
    }
}

impl Write for CloudUpload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == PART_BYTES {
            self.send_buffer()?;
            self.buffer.reserve_exact(PART_BYTES);
        }
        let count = bytes.len().min(PART_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for CloudUpload {
    fn bytes_before_copy(&self, source: &Object, length: u64) -> u64 {
        let to_fill = if self.buffer.is_empty() { 0 } else { PART_BYTES - self.buffer.len() };
        let leaves_a_part = (to_fill + PART_BYTES) as u64 <= length;
        if leaves_a_part && self.ranged_copy(source).is_some() { to_fill as u64 } else { length }
    }

    fn copy(&mut self, source: &Object, range: Range<u64>) -> Result<()> {
        if !self.buffer.is_empty() {
            self.send_buffer()?;
        }
        let length = range.end - range.start;
        let step = length.div_ceil((length / COPIED_PART_BYTES).max(1));
        self.in_parts(async |multipart| {
            for start in range.clone().step_by(step as usize) {
                multipart.copy(source, start..range.end.min(start + step));
            }
            Ok(())
        })
    }

    fn finish(&mut self) -> Result<SyncHandle> {
        let task = if self.multipart.is_none() && self.failure.is_none() {
            let target = self.target.clone();
            let bytes = Bytes::from(std::mem::take(&mut self.buffer));
            let slot = block_on(target.window.admit(bytes.len()));
            spawn_io(move || block_on(target.put(bytes, slot)))
        } else {
            self.send_buffer()?;
            let multipart = self.multipart.take();
            spawn_io(move || multipart.map_or(Ok(()), |mut multipart| block_on(multipart.complete())))
        };
        Ok(Box::new(|| task.wait()?))
    }

    /// An object store makes durable whatever it accepts.
    fn sync(&mut self) -> Result<SyncHandle> {
        Ok(Box::new(|| Ok(())))
    }
}

impl Target {
    fn failed(&self, error: &object_store::Error) -> Error {
        self.cloud.failed("write", self.path.as_ref(), error)
    }

    async fn put(&self, bytes: Bytes, slot: Slot) -> Result<()> {
        self.cloud.store.put(&self.path, bytes.clone().into()).await.map_err(|error| self.failed(&error))?;
        slot.advance(bytes.len());
        Ok(())
    }

    async fn put_part(&self, id: &MultipartId, index: usize, bytes: Bytes, slot: Slot) -> Result<PartId> {
        let put = || self.cloud.multipart.put_part(&self.path, id, index, bytes.clone().into());
        let part = self.cloud.store.repeating(put).await.map_err(|error| self.failed(&error))?;
        slot.advance(bytes.len());
        Ok(part)
    }

    async fn copy_part(&self, id: &MultipartId, index: usize, source: &Object, range: Range<u64>) -> Result<PartId> {
        let copier = self.cloud.ranged_copy.as_ref().ok_or_else(|| Error::internal("the store makes no copies"))?;
        let turn = copier.turn().await;
        let part = CopiedPart {
            target: &self.path,
            upload_id: id,
            index,
            source: &self.cloud.path(&source.place.key)?,
            etag: &source.version.etag,
            range: range.clone(),
        };
        if let Some(copied) = copier.copy(&part).await {
            turn.succeeded();
            return Ok(copied);
        }
        let slot = self.window.admit((range.end - range.start) as usize).await;
        let (bytes, _) = self.cloud.fetch(&source.place.key, &source.version, range, None).await?;
        self.put_part(id, index, bytes, slot).await
    }
}

impl Multipart {
    /// Must be called on the I/O pool.
    fn new(target: &Target) -> Self {
        let creator = target.clone();
        // A task of its own, so that the id arrives, and can be aborted, whatever happens to the parts.
        let id = tokio::spawn(async move {
            let create = || creator.cloud.multipart.create_multipart(&creator.path);
            creator.cloud.store.repeating(create).await.map_err(|error| creator.failed(&error))
        });
        Self {
            target: target.clone(),
            id: id.map(|id| id.map_err(Error::internal)?).boxed().shared(),
            in_flight: JoinSet::new(),
            done: Vec::new(),
            bytes: 0,
            has_copies: false,
            is_complete: false,
        }
    }

    fn next_index(&self) -> usize {
        self.in_flight.len() + self.done.len()
    }

    /// Waits for room in the window, which holds back a writer that is faster than the link.
    async fn send(&mut self, bytes: Bytes) -> Result<()> {
        let slot = self.target.window.admit(bytes.len()).await;
        while let Some(part) = self.in_flight.try_join_next() {
            self.done.push(part.map_err(Error::internal)??);
        }
        let target = self.target.clone();
        let id = self.id.clone();
        let index = self.next_index();
        self.bytes += bytes.len() as u64;
        self.in_flight.spawn(async move { Ok((index, target.put_part(&id.await?, index, bytes, slot).await?)) });
        Ok(())
    }

    fn copy(&mut self, source: &Object, range: Range<u64>) {
        let target = self.target.clone();
        let id = self.id.clone();
        let index = self.next_index();
        let source = source.clone();
        self.bytes += range.end - range.start;
        self.has_copies = true;
        self.in_flight.spawn(async move { Ok((index, target.copy_part(&id.await?, index, &source, range).await?)) });
    }

    async fn complete(&mut self) -> Result<()> {
        while let Some(part) = self.in_flight.join_next().await {
            self.done.push(part.map_err(Error::internal)??);
        }
        self.done.sort_unstable_by_key(|(index, _)| *index);
        let parts = self.done.drain(..).map(|(_, part)| part).collect();
        let target = &self.target;
        let Target { cloud, path, .. } = target;
        let id = self.id.clone().await?;
        if let Err(error) = cloud.multipart.complete_multipart(path, &id, parts).await {
            // If a reply is lost, the store refuses the repeated call. Nothing else makes a file of this name.
            cloud
                .store
                .head(path)
                .await
                .ok()
                .filter(|file| file.size == self.bytes)
                .ok_or_else(|| target.failed(&error))?;
        }
        self.is_complete = true;
        // A clone of S3 may ignore the range of a copy, and still report success.
        if self.has_copies && cloud.store.head(path).await.map_err(|error| target.failed(&error))?.size != self.bytes {
            return Err(Error::storage(format!("the store made a wrong copy for {}{path}", cloud.prefix()))
                .hint("nothing was committed; set `ranged_copy: false` under `storage_options`"));
        }
        Ok(())
    }
}

impl Drop for Multipart {
    fn drop(&mut self) {
        if self.is_complete {
            return;
        }
        block_on(async {
            self.in_flight.shutdown().await;
            if let Ok(id) = self.id.clone().await {
                let Target { cloud, path, .. } = &self.target;
                _ = cloud.store.repeating(|| cloud.multipart.abort_multipart(path, &id)).await;
            }
        });
    }
}
