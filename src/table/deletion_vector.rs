//! Deletion vectors, which mask rows of a data file that stays as it is.

use std::fmt::Display;

use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor as KernelDescriptor;
use delta_kernel::actions::deletion_vector_writer::{KernelDeletionVector, StreamingDeletionVectorWriter};
use deltalake::kernel::{DeletionVectorDescriptor, StorageType};
use roaring::RoaringTreemap;

use super::{FileEntry, FileStatistics, UncommittedFiles, delta_log};
use crate::model::{Error, Result};
use crate::runtime::block_on;
use crate::storage::LibraryStore;

/// The file that holds a deletion vector, relative to the table, unless it is inline or elsewhere.
pub(super) fn path_of(descriptor: &DeletionVectorDescriptor) -> Option<String> {
    let root = url::Url::parse("memory:///").ok()?;
    let url = KernelDescriptor::try_from(descriptor.clone()).ok()?.absolute_path(&root).ok()??;
    Some(url.as_str().strip_prefix(root.as_str())?.to_owned())
}

/// The numbers of a file's masked rows.
pub(super) fn read_deletion_vector(file: &FileEntry) -> Result<RoaringTreemap> {
    let Some(descriptor) = file.add.deletion_vector.clone() else { return Ok(RoaringTreemap::new()) };
    let store = LibraryStore::new(&file.folder)?;
    let unreadable =
        |error: &dyn Display| store.failure(format_args!("the deletion vector of {}", file.place()), error);
    let descriptor = KernelDescriptor::try_from(descriptor).map_err(|error| unreadable(&error))?;
    let log_store = delta_log::log_store(&store)?;
    let storage = block_on(async { log_store.engine(None).storage_handler() });
    descriptor.read(storage, &store.url).map_err(|error| unreadable(&error))
}

/// The same data file with `rows` masked, in a new deletion vector beside it.
pub fn write_deletion_vector(
    file: &FileEntry,
    rows: &RoaringTreemap,
    total_rows: u64,
    output: &UncommittedFiles,
) -> Result<FileEntry> {
    let mut vector = KernelDeletionVector::new();
    vector.add_deleted_row_indexes(rows);
    let mut bytes = Vec::new();
    let mut writer = StreamingDeletionVectorWriter::new(&mut bytes);
    let written = writer.write_deletion_vector(vector).map_err(Error::internal)?;
    writer.finalize().map_err(Error::internal)?;

    let descriptor = DeletionVectorDescriptor {
        storage_type: StorageType::UuidRelativePath,
        path_or_inline_dv: z85::encode(uuid::Uuid::new_v4().as_bytes()),
        offset: Some(written.offset),
        size_in_bytes: written.size_in_bytes,
        cardinality: written.cardinality,
    };
    let path = path_of(&descriptor).ok_or_else(|| Error::internal("a new deletion vector has no path"))?;
    output.put(&path, bytes.into())?;

    let known = file.statistics().cloned().unwrap_or_default();
    let statistics = FileStatistics { num_records: total_rows, tight_bounds: Some(false), ..known };
    let mut add = file.add.clone();
    add.deletion_vector = Some(descriptor);
    add.stats = Some(statistics.to_json());
    Ok(FileEntry::new(&file.folder, add))
}
