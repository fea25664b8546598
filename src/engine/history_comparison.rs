//! Finding what a stored history holds that another history of the same keys does not.

use arrow::array::{AsArray, RecordBatch, new_null_array};
use arrow::compute::is_not_null;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::TimestampMicrosecondType;
use itertools::Itertools;

use super::CompiledRules;
use super::job_size::{partition_count, spans};
use super::key::{self, EncodedKeys};
use super::refusal::Examples;
use super::scan::RECORD_BYTES;
use super::shuffle::{Buckets, ShuffleBlock};
use super::shuffle_record::Record;
use crate::columnar::Span;
use crate::model::{Micros, Result, time};
use crate::parallel::in_parallel;
use crate::storage::Scratch;
use crate::table::{DataFile, Layout, is_tombstone};
use crate::values::cast;

/// One of the two histories.
pub struct History<'a> {
    pub layout: &'a Layout,
    pub files: &'a [DataFile],
    /// For each data column of the plan, this history's columns that hold its values. The first that is not NULL counts.
    pub columns: Vec<Vec<usize>>,
}

/// The moments at which the two histories must read the same.
pub struct Moments {
    /// Every moment up to this one.
    pub all_until: Micros,
    /// Ascending.
    pub listed: Vec<Micros>,
}

impl Moments {
    /// The first of them that is not before `time`, or the end of time.
    fn next_from(&self, time: Micros) -> Micros {
        if time <= self.all_until {
            return time;
        }
        self.listed.get(self.listed.partition_point(|listed| *listed < time)).copied().unwrap_or(Micros::MAX)
    }
}

#[derive(Default)]
pub struct Differences {
    /// Stored versions whose values the other history lacks altogether.
    pub lost: Examples<String>,
    /// Keys that read differently at one of the moments.
    pub differing: Examples<String>,
}

/// Compares the values that `compiled` checks, in its types. Tombstones count as no row.
pub fn compare(
    compiled: &CompiledRules,
    histories: [&History; 2],
    moments: &Moments,
    scratch: &Scratch,
) -> Result<Differences> {
    let rows = histories.iter().flat_map(|history| history.files).map(|file| file.rows() as usize).sum();
    let partitions = partition_count(rows, rows, scratch.budget().per_task());
    let scan = |history: &History| {
        in_parallel(spans(history.files), |(file, span)| {
            records(compiled, history, file, span, partitions)?.finish(scratch)
        })
    };
    let scanned = [scan(histories[0])?, scan(histories[1])?];
    let found = in_parallel(0..partitions, |partition| {
        let read = |side: &[ShuffleBlock]| side.iter().map(|block| block.read(partition)).collect::<Result<Vec<_>>>();
        let lists = [read(&scanned[0])?, read(&scanned[1])?];
        let mut versions = Vec::new();
        for (lists, is_stored) in lists.iter().zip([true, false]) {
            let records = lists.iter().flat_map(|list| Record::read_all(list));
            versions.extend(records.map(|record| Version::new(&record, is_stored)));
        }
        versions.sort_unstable();
        let mut differences = Differences::default();
        for versions in versions.chunk_by(|a, b| a.key == b.key) {
            differences.add_key(compiled, versions, moments);
        }
        Ok(differences)
    })?;
    let mut all = Differences::default();
    for differences in found {
        all.lost.merge_least(differences.lost);
        all.differing.merge_least(differences.differing);
    }
    Ok(all)
}

/// Sorts a key's versions by their values, and then by time.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Version<'a> {
    key: &'a [u8],
    fingerprint: Option<u64>,
    start: Micros,
    end: Micros,
    is_stored: bool,
}

impl<'a> Version<'a> {
    fn new(record: &Record<'a>, is_stored: bool) -> Self {
        let start = record.start.unwrap_or(Micros::MIN);
        let end = record.end.unwrap_or(Micros::MAX);
        Self { key: record.key, fingerprint: record.fingerprint, start, end, is_stored }
    }
}

impl Differences {
    fn add_key(&mut self, compiled: &CompiledRules, versions: &[Version], moments: &Moments) {
        let key = || compiled.describe_key(versions[0].key);
        let mut first_difference = None;
        for alike in versions.chunk_by(|a, b| a.fingerprint == b.fingerprint) {
            if alike.iter().all(|version| version.is_stored) {
                for version in alike {
                    self.lost.add_least(format!("{}  loses its version from {}", key(), time::text(version.start)));
                }
            }
            let [stored, other] = [true, false].map(|is_stored| {
                let side = alike.iter().filter(|version| version.is_stored == is_stored);
                bounds(side, moments)
            });
            let unequal = stored.iter().zip_longest(&other).find(|pair| pair.both().is_none_or(|(a, b)| a != b));
            let moment = unequal.map(|pair| *pair.reduce(std::cmp::min));
            first_difference = first_difference.into_iter().chain(moment).min();
        }
        if let Some(moment) = first_difference {
            self.differing.add_least(format!("{}  reads differently as of {}", key(), time::text(moment)));
        }
    }
}

/// The moments at which some values become valid and cease to be, in turn.
fn bounds<'a>(versions: impl Iterator<Item = &'a Version<'a>>, moments: &Moments) -> Vec<Micros> {
    let intervals = versions.map(|version| [moments.next_from(version.start), moments.next_from(version.end)]);
    let seen = intervals.filter(|[start, end]| start < end);
    let joined = seen.coalesce(|a, b| if b[0] <= a[1] { Ok([a[0], a[1].max(b[1])]) } else { Err((a, b)) });
    joined.flatten().collect()
}

fn records(
    compiled: &CompiledRules,
    history: &History,
    file: &DataFile,
    span: &Span,
    partitions: usize,
) -> Result<Buckets> {
    let layout = history.layout;
    let schema = std::sync::Arc::new(compiled.layout.data_schema());
    let mut buckets = Buckets::new(partitions, span.rows.len() * RECORD_BYTES);
    let mut keys = EncodedKeys::default();
    for batch in file.read_remaining(span, &layout.all_columns())? {
        let batch = batch?;
        let mut fits = vec![true; batch.num_rows()];
        let mut columns = Vec::new();
        for (field, sources) in schema.fields().iter().zip(&history.columns) {
            let mut values = new_null_array(field.data_type(), batch.num_rows());
            for source in sources.iter().rev() {
                let preferred =
                    cast::lossless_or_null(batch.column(*source), field.data_type(), compiled.zone, |row| {
                        fits[row] = false
                    })?;
                values =
                    if sources.len() == 1 { preferred } else { zip(&is_not_null(&preferred)?, &preferred, &values)? };
            }
            columns.push(values);
        }
        let rows = RecordBatch::try_new(schema.clone(), columns)?;
        let mut fingerprints = Vec::new();
        compiled.fingerprints(&rows, &mut fingerprints)?;
        compiled.keys(&rows, &mut keys)?;

        let times = |column: usize| batch.column(column).as_primitive::<TimestampMicrosecondType>();
        let flags = layout.is_deleted.map(|column| batch.column(column).as_string_view());
        for (row, (start, end)) in times(layout.valid_from).iter().zip(times(layout.valid_to)).enumerate() {
            if is_tombstone(flags, row) {
                continue;
            }
            let key = keys.get(row);
            let fingerprint = fits[row].then_some(fingerprints[row]);
            Record { key, start, end: layout.end(end), fingerprint, ..Record::default() }
                .write(buckets.of_hash(key::hash(key)));
        }
    }
    Ok(buckets)
}
