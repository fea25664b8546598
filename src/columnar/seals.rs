//! What lakesnap adds to a Parquet file: a checksum and a block of fingerprints for each row group.
//!
//! A block follows its row group, where other readers never look. The footer says where the blocks are, and
//! its own checksum stands just before it.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_64_with_seed};

use super::{ParquetFile, reader};
use crate::model::Result;

pub(super) const FOOTER_KEY: &str = "lakesnap.row_groups";
const BLOCK_MAGIC: [u8; 8] = *b"LSNAPFP1";
/// The magic number and the checksum.
const BLOCK_HEADER_BYTES: usize = 16;

/// What the footer holds for each row group.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Seal {
    pub checksum: u64,
    pub block: Option<u64>,
}

impl Seal {
    /// The block's checksum covers the definition and the row group, so a block never passes for another's.
    pub fn block_header(&self, values: &[u8], definition: u64) -> [[u8; 8]; 2] {
        [BLOCK_MAGIC, xxh3_64_with_seed(values, definition ^ self.checksum).to_le_bytes()]
    }
}

/// `footer` runs to the end of the file.
pub(super) fn footer_checksum(footer: &[u8]) -> [u8; 8] {
    xxh3_64(footer).to_le_bytes()
}

/// The checksums and fingerprint blocks of a file that [`super::FileWriter`] wrote.
#[derive(Clone)]
pub struct Seals(Vec<Seal>);

impl Seals {
    pub fn of(file: &ParquetFile) -> Result<Self> {
        // A file ends with its footer, the footer's length, and a magic number.
        let size = file.object().size();
        let length = u32::from_le_bytes(file.bytes(size - 8..size)?.as_chunks().0[0]);
        let tail = file.bytes(size.saturating_sub(u64::from(length) + 16)..size)?;
        if tail[..8] != footer_checksum(&tail[8..]) {
            return Err(reader::damaged(file.object(), "its footer fails its checksum"));
        }
        let seals = file.footer_value(FOOTER_KEY).and_then(|text| serde_json::from_str::<Vec<Seal>>(text).ok());
        let seals = seals.filter(|seals| seals.len() == file.footer().num_row_groups());
        seals.map(Self).ok_or_else(|| reader::damaged(file.object(), "its footer has lost its checksums"))
    }

    /// Fails unless a row group fits its checksum.
    pub fn check(&self, file: &ParquetFile, row_group: usize) -> Result<()> {
        file.expect_row_group(row_group);
        let mut hasher = Xxh3Default::new();
        file.copy_chunks(row_group, 0).try_for_each(|chunk| chunk.map(|chunk| hasher.update(&chunk.pages)))?;
        self.require(file, row_group, hasher.digest())
    }

    pub(super) fn require(&self, file: &ParquetFile, row_group: usize, checksum: u64) -> Result<()> {
        if checksum != self.0[row_group].checksum {
            return Err(reader::damaged(file.object(), format!("row group {row_group} fails its checksum")));
        }
        Ok(())
    }

    /// `None` if the block is missing, damaged, or of another definition.
    pub fn fingerprints(&self, file: &ParquetFile, row_group: usize, definition: u64) -> Result<Option<Vec<u64>>> {
        let (seal, rows) = (self.0[row_group], file.footer().row_group(row_group).num_rows() as u64);
        let range =
            seal.block.map(|start| start..start.saturating_add(BLOCK_HEADER_BYTES as u64 + rows.saturating_mul(8)));
        let Some(range) = range.filter(|range| range.end <= file.object().size()) else { return Ok(None) };
        let block = file.bytes(range)?;
        let (header, values) = block.split_at(BLOCK_HEADER_BYTES);
        let is_intact = header == seal.block_header(values, definition).as_flattened();
        Ok(is_intact.then(|| values.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes)).collect()))
    }
}
