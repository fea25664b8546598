//! The prefilter for a small extract that deletes no absent key: only the stored versions of its own keys can matter.
//!
//! For 10,000 rows against a table of 5 million, a full scan takes 1.3 times as long, and skipping unchanged rows
//! 1.1.

use hashbrown::HashSet;
use itertools::Itertools;

use crate::engine::match_input::MatchInput;
use crate::engine::scan::StoredScan;
use crate::engine::shuffle_record::Record;
use crate::engine::write::OnChange;
use crate::engine::{Job, key};
use crate::model::Result;
use crate::table::DataFile;

pub fn scan(job: &Job, files: &[DataFile], input: &mut MatchInput, on_change: OnChange) -> Result<()> {
    input.add_whole_extracts()?;
    // Another key with the same hash passes too, and the match tells them apart.
    let mut hashes = HashSet::new();
    for (block, partition) in input.records.iter().cartesian_product(0..input.partitions) {
        hashes.extend(Record::read_all(&block.read(partition)?).map(|record| key::hash(record.key)));
    }
    let wanted = StoredScan { keys: Some(&hashes), ..StoredScan::by(job) };
    let partitions = input.partitions;
    input.add_files(files, |_, file, span, scan| {
        let (records, stats) = scan(file, span, wanted)?;
        if (0..partitions).any(|partition| records.size(partition) > 0) {
            on_change(file);
        }
        Ok((records, stats))
    })
}
