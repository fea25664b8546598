//! What lakesnap adds to a Parquet file: a checksum for each column chunk, and a block of fingerprints for each row group.
//!
//! A block lies between chunks, where other readers never look. The footer says where the blocks are, and
//! its own checksum stands just before it.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_64_with_seed};

use super::parquet_reader::{self, chunk_range};
use super::{Chunk, ParquetFile};
use crate::model::{Error, Result};
use crate::storage::Need;

pub(super) const FOOTER_KEY: &str = "lakesnap.row_groups";
const BLOCK_MAGIC: [u8; 8] = *b"LSNAPFP1";
/// The magic number and the checksum.
const BLOCK_HEADER_BYTES: usize = 16;
/// How much of a chunk is hashed at a time: little enough to stay in cache.
const CHECK_BYTES: u64 = 256 << 10;

/// What the footer holds for each row group.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RowGroupChecksums {
    /// Of the `chunks` that never change. Format 1 has none of those, and this is of all the chunks' bytes.
    pub checksum: u64,
    pub block: Option<u64>,
    #[serde(default)]
    pub chunks: Vec<u64>,
}

impl RowGroupChecksums {
    /// The block's checksum covers the definition and the row group, so a block never passes for another's.
    pub fn block_header(&self, values: &[u8], definition: u64) -> [[u8; 8]; 2] {
        [BLOCK_MAGIC, xxh3_64_with_seed(values, definition ^ self.checksum).to_le_bytes()]
    }

    pub fn block_range(&self, rows: i64) -> Option<Range<u64>> {
        let bytes = (rows as u64).saturating_mul(8).saturating_add(BLOCK_HEADER_BYTES as u64);
        self.block.map(|start| start..start.saturating_add(bytes))
    }
}

/// `footer` runs to the end of the file.
pub(super) fn footer_checksum(footer: &[u8]) -> [u8; 8] {
    xxh3_64(footer).to_le_bytes()
}

/// The checksums and fingerprint blocks of a file that [`super::FileWriter`] wrote.
#[derive(Clone)]
pub struct FileChecksums {
    pub(super) row_groups: Arc<[RowGroupChecksums]>,
    /// The row groups and leaves that have passed their check.
    checked: Arc<Mutex<HashSet<(usize, usize)>>>,
}

impl FileChecksums {
    pub fn of(file: &ParquetFile) -> Result<Self> {
        // A file ends with its footer, the footer's length, and a magic number.
        let size = file.object().size();
        let length = u32::from_le_bytes(file.bytes(size - 8..size)?.as_chunks().0[0]);
        let tail = file.bytes(size.saturating_sub(u64::from(length) + 16)..size)?;
        if tail[..8] != footer_checksum(&tail[8..]) {
            return Err(parquet_reader::damaged(file.object(), "its footer fails its checksum"));
        }
        let checksums =
            file.footer_value(FOOTER_KEY).and_then(|text| serde_json::from_str::<Vec<RowGroupChecksums>>(text).ok());
        let checksums = checksums.filter(|checksums| checksums.len() == file.footer().num_row_groups());
        let checksums =
            checksums.ok_or_else(|| parquet_reader::damaged(file.object(), "its footer has lost its checksums"))?;
        Ok(Self { row_groups: checksums.into(), checked: Arc::default() })
    }

    /// Fails unless the chunks of some leaf columns in a row group fit their checksums.
    pub fn check(&self, file: &ParquetFile, row_group: usize, mut leaves: Vec<usize>) -> Result<()> {
        let stored = &self.row_groups[row_group];
        let chunks = file.footer().row_group(row_group).columns();
        leaves.retain(|leaf| !self.checked.lock().contains(&(row_group, *leaf)));
        if stored.chunks.is_empty() && !leaves.is_empty() {
            leaves = (0..chunks.len()).collect();
            file.prefetch(chunks.iter().map(chunk_range), Need::Now);
            if checksum(file, chunks.iter().map(chunk_range))? != stored.checksum {
                return Err(mismatch(file, row_group));
            }
        } else {
            file.prefetch(leaves.iter().map(|leaf| chunk_range(&chunks[*leaf])), Need::Now);
            for leaf in &leaves {
                if Some(&checksum(file, [chunk_range(&chunks[*leaf])])?) != stored.chunks.get(*leaf) {
                    return Err(mismatch(file, row_group));
                }
            }
        }
        self.checked.lock().extend(leaves.into_iter().map(|leaf| (row_group, leaf)));
        Ok(())
    }

    /// Has a row group checked again, since its bytes will be fetched again.
    pub fn forget(&self, row_group: usize) {
        self.checked.lock().retain(|(checked, _)| *checked != row_group);
    }

    /// Whether each chunk has a checksum of its own, which can go with it to another file. In format 1 none has.
    pub fn cover_each_chunk(&self) -> bool {
        self.row_groups.iter().all(|stored| !stored.chunks.is_empty())
    }

    /// One for each leaf column, except in format 1.
    pub fn of_chunks(&self, row_group: usize) -> &[u64] {
        &self.row_groups[row_group].chunks
    }

    /// Whether the chunks of two leaves hold the same bytes, going by their checksums.
    pub fn are_equal(&self, row_group: usize, leaves: [usize; 2]) -> bool {
        let [first, second] = leaves.map(|leaf| self.row_groups[row_group].chunks.get(leaf));
        first.is_some() && first == second
    }

    /// A chunk as it is stored, provided that it fits its checksum.
    pub fn checked_chunk(&self, file: &ParquetFile, row_group: usize, leaf: usize) -> Result<Chunk> {
        let chunk = file.copy_chunk(file.footer().row_group(row_group).column(leaf).clone())?;
        let is_intact = self.row_groups[row_group].chunks.get(leaf) == Some(&chunk.checksum);
        if is_intact { Ok(chunk) } else { Err(mismatch(file, row_group)) }
    }

    /// Where a row group's block of fingerprints is.
    pub fn block_range(&self, file: &ParquetFile, row_group: usize) -> Option<Range<u64>> {
        let range = self.row_groups[row_group].block_range(file.footer().row_group(row_group).num_rows());
        range.filter(|range| range.end <= file.object().size())
    }

    /// `None` if the block is missing, damaged, or of another definition.
    pub fn fingerprints(&self, file: &ParquetFile, row_group: usize, definition: u64) -> Result<Option<Vec<u64>>> {
        let stored = &self.row_groups[row_group];
        let Some(range) = self.block_range(file, row_group) else { return Ok(None) };
        let block = file.bytes(range)?;
        let (header, values) = block.split_at(BLOCK_HEADER_BYTES);
        let is_intact = header == stored.block_header(values, definition).as_flattened();
        Ok(is_intact.then(|| values.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes)).collect()))
    }
}

fn checksum(file: &ParquetFile, ranges: impl IntoIterator<Item = Range<u64>>) -> Result<u64> {
    let mut hasher = Xxh3Default::new();
    for range in ranges {
        for start in range.clone().step_by(CHECK_BYTES as usize) {
            hasher.update(&file.bytes(start..range.end.min(start + CHECK_BYTES))?);
        }
    }
    Ok(hasher.digest())
}

fn mismatch(file: &ParquetFile, row_group: usize) -> Error {
    parquet_reader::damaged(file.object(), format!("row group {row_group} fails its checksum"))
}
