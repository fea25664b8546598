//! Checking that a stored history keeps its promises: one open version per key, start before end, no overlaps.

use itertools::Itertools;

use super::job_size::{partition_count, spans};
use super::refusal::Examples;
use super::scan::{self, StoredScan};
use super::shuffle_record::Record;
use super::{CompiledRules, key};
use crate::model::{Micros, Result, counted, time};
use crate::parallel::in_parallel;
use crate::storage::Scratch;
use crate::table::{DataFile, Layout};

#[derive(Default)]
pub struct Audit {
    pub versions: u64,
    pub keys: u64,
    /// Keys whose open version is not a tombstone.
    pub live: u64,
    /// The latest start or end of any version.
    pub latest: Option<Micros>,
    /// The key that has it.
    pub latest_key: Vec<u8>,
    faults: [Examples<String>; 4],
    /// How many versions end each of the [`GAPS`] before the next one of their key starts.
    gaps: [u64; GAPS.len()],
}

/// None, and those that inclusive ends leave.
const GAPS: [Micros; 6] = [0, 1, 1000, time::SECOND, 60 * time::SECOND, time::DAY];

const FAULTS: [&str; 4] = [
    "more than one open version",
    "a version that does not start before it ends",
    "versions that overlap",
    "NULL in every part",
];

impl Audit {
    /// Each broken promise, followed by the first few keys that break it. Empty for a sound history.
    pub fn problems(&self) -> Vec<String> {
        let found = self.faults.iter().zip(FAULTS).filter(|(keys, _)| keys.count > 0);
        let describe = |(keys, fault): (&Examples<String>, &str)| {
            std::iter::once(format!("{} with {fault}:", counted(keys.count, "key")))
                .chain(keys.clone().lines().map(|key| format!("  {key}")))
        };
        found.flat_map(describe).collect()
    }

    /// The gap that versions leave before the next more often than none, if there is one.
    pub fn usual_gap(&self) -> Option<Micros> {
        let (gap, count) = GAPS.into_iter().zip(self.gaps).max_by_key(|(_, count)| *count)?;
        (count > self.gaps[0]).then_some(gap)
    }

    /// `versions` are one key's, in order of start.
    fn add_key(&mut self, compiled: &CompiledRules, versions: &[Record]) {
        let end = |version: &Record| version.end.unwrap_or(Micros::MAX);
        let open = || versions.iter().filter(|version| version.end.is_none());
        // Where times have been cut, a version that was shorter than a millisecond has no length left.
        let culprits = [
            open().nth(1),
            versions.iter().find(|version| {
                version.start.is_none_or(|start| start > end(version) || start == end(version) && !compiled.cuts_times)
            }),
            versions
                .iter()
                .tuple_windows()
                .find(|(a, b)| a.end.or(b.end).is_some() && Some(end(a)) > b.start)
                .map(|(_, b)| b),
            versions.first().filter(|version| key::is_null(version.key)),
        ];
        for (faults, version) in self.faults.iter_mut().zip(culprits) {
            if let Some(version) = version {
                let start = version.start.map_or("NULL".to_owned(), time::text);
                faults.add(|| format!("{}  from {start}", compiled.describe_key(version.key)));
            }
        }
        for gap in versions.iter().tuple_windows().filter_map(|(a, b)| b.start?.checked_sub(a.end?)) {
            // A day is an hour shorter or longer when the clocks change.
            let gap = if gap.abs_diff(time::DAY) == 3600 * time::SECOND as u64 { time::DAY } else { gap };
            GAPS.iter().position(|known| *known == gap).inspect(|position| self.gaps[*position] += 1);
        }
        self.keys += 1;
        self.versions += versions.len() as u64;
        self.live += u64::from(open().any(|version| !version.is_deleted));
        let latest = versions.iter().filter_map(|version| version.start.max(version.end)).max();
        if latest > self.latest {
            self.latest = latest;
            self.latest_key = versions[0].key.to_vec();
        }
    }

    fn merge(mut self, other: Self) -> Self {
        self.versions += other.versions;
        self.keys += other.keys;
        self.live += other.live;
        self.gaps.iter_mut().zip(other.gaps).for_each(|(count, more)| *count += more);
        if other.latest > self.latest {
            self.latest = other.latest;
            self.latest_key = other.latest_key;
        }
        self.faults.iter_mut().zip(other.faults).for_each(|(faults, more)| faults.merge(more));
        self
    }
}

/// `layout` is the one that the files were written under.
pub fn audit(compiled: &CompiledRules, layout: &Layout, files: &[DataFile], scratch: &Scratch) -> Result<Audit> {
    let rows = files.iter().map(|file| file.rows() as usize).sum();
    let partitions = partition_count(rows, rows, scratch.budget().per_task());
    let wanted = StoredScan {
        sequences: false,
        fingerprints: false,
        rows: None,
        updated_at: false,
        recomputed_updated_at: false,
        closed_starts: true,
        keys: None,
        ended_after: Micros::MIN,
    };
    spans(files).for_each(|(file, span)| scan::prefetch_span(compiled, layout, file, span, wanted));
    let scanned = in_parallel(spans(files), |(file, span)| {
        scan::stored_part(compiled, layout, file, span, wanted, partitions)?.0.finish(scratch)
    })?;

    let audits = in_parallel(0..partitions, |partition| {
        let lists: Vec<_> = scanned.iter().map(|block| block.read(partition)).try_collect()?;
        let records = lists.iter().flat_map(|bytes| Record::read_all(bytes)).collect_vec();
        // The hash brings a key's versions together, and the key itself parts those that merely share it.
        let mut order =
            records.iter().zip(0..).map(|(record, index): (_, u64)| key::hash(record.key) << 32 | index).collect_vec();
        order.sort_unstable();
        let mut audit = Audit::default();
        let mut versions = Vec::new();
        for neighbours in order.chunk_by(|a, b| a >> 32 == b >> 32) {
            versions.clear();
            versions.extend(neighbours.iter().map(|pair| records[*pair as u32 as usize]));
            versions.sort_unstable_by_key(|version| (version.key, version.start, version.end.unwrap_or(Micros::MAX)));
            versions.chunk_by(|a, b| a.key == b.key).for_each(|versions| audit.add_key(compiled, versions));
        }
        Ok(audit)
    })?;
    Ok(audits.into_iter().fold(Audit::default(), Audit::merge))
}
