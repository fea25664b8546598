//! Writing a file to an object store: in one request if it is small, and otherwise in parts.
//!
//! `object_store`'s own writers cannot abort an upload once a part has failed, and its parts would be billed unseen.

use std::collections::VecDeque;
use std::io::{self, Write};

use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStoreExt};
use tokio::task::JoinHandle;

use super::cloud::Cloud;
use super::{SyncHandle, Upload};
use crate::model::{Error, Result};
use crate::runtime::block_on;

const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 2;

pub struct CloudUpload {
    cloud: Cloud,
    path: Path,
    /// The part that is being filled.
    buffer: Vec<u8>,
    /// Present from the first full part until the upload is complete.
    multipart: Option<Box<dyn MultipartUpload>>,
    in_flight: VecDeque<JoinHandle<object_store::Result<()>>>,
    has_failed: bool,
}

impl CloudUpload {
    pub fn new(cloud: Cloud, path: Path) -> Self {
        Self { cloud, path, buffer: Vec::new(), multipart: None, in_flight: VecDeque::new(), has_failed: false }
    }

    /// A file that has lost a part must never be completed, so one failure ends the upload.
    fn attempt(&mut self, step: impl AsyncFnOnce(&mut Self) -> object_store::Result<()>) -> Result<()> {
        if self.has_failed {
            return Err(Error::storage(format!("the upload of {} failed", self.path)));
        }
        let done = block_on(step(self));
        self.has_failed = done.is_err();
        done.map_err(|error| self.cloud.failed("write", self.path.as_ref(), &error))
    }

    async fn send_part(&mut self) -> object_store::Result<()> {
        self.wait_until_in_flight(PARTS_IN_FLIGHT - 1).await?;
        let multipart = match &mut self.multipart {
            Some(multipart) => multipart,
            none => none.insert(self.cloud.store.put_multipart(&self.path).await?),
        };
        self.in_flight.push_back(tokio::spawn(multipart.put_part(std::mem::take(&mut self.buffer).into())));
        Ok(())
    }

    async fn wait_until_in_flight(&mut self, most: usize) -> object_store::Result<()> {
        while self.in_flight.len() > most
            && let Some(part) = self.in_flight.pop_front()
        {
            part.await??;
        }
        Ok(())
    }

    async fn complete(&mut self) -> object_store::Result<()> {
        if self.multipart.is_none() {
            return self.cloud.store.put(&self.path, std::mem::take(&mut self.buffer).into()).await.map(drop);
        }
        self.send_part().await?;
        self.wait_until_in_flight(0).await?;
        if let Some(multipart) = &mut self.multipart {
            multipart.complete().await?;
        }
        self.multipart = None;
        Ok(())
    }
}

impl Write for CloudUpload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == PART_BYTES {
            self.attempt(Self::send_part)?;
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
    fn finish(&mut self) -> Result<SyncHandle> {
        self.attempt(Self::complete)?;
        self.sync()
    }

    /// An object store makes durable whatever it accepts.
    fn sync(&mut self) -> Result<SyncHandle> {
        Ok(Box::new(|| Ok(())))
    }
}

impl Drop for CloudUpload {
    fn drop(&mut self) {
        self.in_flight.iter().for_each(JoinHandle::abort);
        if let Some(mut multipart) = self.multipart.take() {
            _ = block_on(multipart.abort());
        }
    }
}
