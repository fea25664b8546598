//! `overwrite_cols`: giving the open versions an extract's values in some columns, once the extract has been applied.
//!
//! The scan pairs each live version with its row by key, and by a fingerprint of those columns finds the few that differ.
//! Their values travel through scratch space to the spans that hold the versions, whose other chunks are copied.

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat, interleave, take_record_batch};
use hashbrown::HashMap;
use itertools::Itertools;
use parking_lot::Mutex;

use super::job_size::{partition_count, spans};
use super::log_events::Event;
use super::scan::{self, AllRows, StoredScan};
use super::shuffle::{Buckets, ShuffleBlock};
use super::shuffle_record::Record;
use super::write::Sinks;
use super::{CompiledRules, EXPANSION, Job};
use crate::columnar::{Span, compact};
use crate::extract::Staged;
use crate::model::{Micros, Result};
use crate::parallel::in_parallel;
use crate::scd::CLOCK_TOLERANCE;
use crate::scd::change_log::LogFold;
use crate::table::{DataFile, FileEntry, UncommittedFiles, open_each};

/// The live versions whose values differ from an extract's in the columns that a job checks.
pub struct Differences<'a> {
    job: &'a Job<'a>,
    files: Vec<DataFile>,
    /// For each span of the files, the extract's values of its versions that differ.
    pieces: Vec<Mutex<Vec<Piece>>>,
    pub totals: Totals,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub differing: u64,
    /// Rows whose key has no live version, and was not erased.
    pub only_in_extract: u64,
    pub only_in_table: u64,
}

/// Some versions of a span, and their new values by column.
struct Piece {
    rows: Vec<u32>,
    columns: Vec<Staged>,
}

impl<'a> Differences<'a> {
    /// The `job` has one extract, and checks plain columns of it. If it `spares_newer`, a row that is older than what the
    /// table knows of its key is no difference.
    pub fn find(job: &'a Job<'a>, spares_newer: bool) -> Result<Self> {
        let step = &job.steps[0];
        let compiled = job.compiled;
        let layout = &compiled.layout;
        let files = open_each(job.files.iter().filter(|file| file.may_hold_open(layout)), |file| {
            compiled.open(file, job.scratch)
        })?;
        let rows = step.extract.rows() + files.iter().map(|file| file.rows() as usize).sum::<usize>();
        let partitions = partition_count(rows, rows, job.scratch.budget().per_task());
        let wanted = StoredScan {
            fingerprints: true,
            updated_at: spares_newer,
            sequences: false,
            ended_after: Micros::MAX,
            ..StoredScan::by(job)
        };
        let parts = step.extract.parts().len();
        scan::prefetch_parts(job, step, 0..parts);
        spans(&files).for_each(|(file, span)| scan::prefetch_span(compiled, layout, file, span, wanted));
        let stored = in_parallel(spans(&files), |(file, span)| {
            let _permit = job.scratch.budget().admit(file.parquet.stored_bytes(span) * EXPANSION);
            scan::stored_part(compiled, layout, file, span, wanted, partitions)?.0.finish(job.scratch)
        })?;
        let scanned = scan::extract_parts(job, step, 0..parts, partitions, |_| AllRows)?;
        let observed = scanned.into_iter().map(|(part, ())| part.records).collect_vec();
        let paired = in_parallel(0..partitions, |partition| pair(job, &stored, &observed, partition, spares_newer))?;
        drop((stored, observed));

        let mut totals = Totals::default();
        for (_, found) in &paired {
            totals.differing += found.differing;
            totals.only_in_extract += found.only_in_extract;
            totals.only_in_table += found.only_in_table;
        }
        let found = Self { job, pieces: spans(&files).map(|_| Mutex::default()).collect(), files, totals };
        in_parallel(0..parts, |part| found.send_values(part, paired.iter().map(|(pairs, _)| pairs)))?;
        Ok(found)
    }

    /// The table's positions of the checked columns.
    fn columns(&self) -> Result<Vec<usize>> {
        let CompiledRules { checked, layout, .. } = self.job.compiled;
        Ok(checked.iter().map(|column| layout.schema.index_of(&column.name)).try_collect()?)
    }

    fn send_values<'b>(&self, part: usize, paired: impl Iterator<Item = &'b ShuffleBlock>) -> Result<()> {
        let job = self.job;
        let extract = job.steps[0].extract;
        let mut pairs: Vec<[u32; 3]> = Vec::new();
        for block in paired {
            let bytes = block.read(part)?;
            pairs.extend(
                bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|number| u32::from_le_bytes(*number))
                    .tuples()
                    .map(|(a, b, c)| [a, b, c]),
            );
        }
        if pairs.is_empty() {
            return Ok(());
        }
        let _permit = job.scratch.budget().admit(extract.parts()[part].stored_bytes() * EXPANSION);
        pairs.sort_unstable();
        let columns: Vec<_> =
            job.compiled.checked.iter().map(|column| extract.schema().index_of(&column.name)).try_collect()?;
        let batches: Vec<_> =
            extract.read(part, &columns, Some(&pairs.iter().map(|[row, ..]| *row).collect_vec()))?.try_collect()?;
        let values = arrow::compute::concat_batches(batches[0].schema_ref(), &batches)?;
        let by_span =
            (0..).zip(&pairs).map(|(index, [_, span, row]): (u32, _)| (*span, (index, *row))).into_group_map();
        for (span, versions) in by_span {
            let (indices, rows): (Vec<u32>, _) = versions.into_iter().unzip();
            let piece = compact(&take_record_batch(&values, &UInt32Array::from(indices))?)?;
            let columns = piece.columns().iter().map(|column| Staged::new(column, job.scratch)).try_collect()?;
            self.pieces[span as usize].lock().push(Piece { rows, columns });
        }
        Ok(())
    }

    /// A span's stored values in the checked `columns`, and the same with the extract's laid over them.
    fn before_and_after(
        &self,
        number: usize,
        file: &DataFile,
        span: &Span,
        columns: &[usize],
    ) -> Result<[Vec<ArrayRef>; 2]> {
        let pieces = std::mem::take(&mut *self.pieces[number].lock());
        let mut sources = (0..span.rows.len()).map(|row| (0, row)).collect_vec();
        for (piece, Piece { rows, .. }) in (1..).zip(&pieces) {
            rows.iter().enumerate().for_each(|(index, row)| sources[*row as usize] = (piece, index));
        }
        let before = whole_columns(file, span, columns)?;
        let after = before.iter().enumerate().map(|(column, stored)| {
            let new: Vec<_> = pieces.iter().map(|piece| piece.columns[column].load()).try_collect()?;
            let arrays = std::iter::once(stored).chain(&new).map(AsRef::as_ref).collect_vec();
            Ok(interleave(&arrays, &sources)?)
        });
        let after = after.collect::<Result<_>>()?;
        Ok([before, after])
    }

    fn is_touched(&self, span: usize) -> bool {
        !self.pieces[span].lock().is_empty()
    }

    /// Gives `compare` the checked columns of each span that has a difference: as they are, and as the extract has them.
    pub fn compare<T: Send>(&self, compare: impl Fn(&[ArrayRef], &[ArrayRef]) -> Result<T> + Sync) -> Result<Vec<T>> {
        let columns = self.columns()?;
        in_parallel(
            spans(&self.files).enumerate().filter(|(number, _)| self.is_touched(*number)),
            |(number, (file, span))| {
                let _permit = self.job.scratch.budget().admit(file.parquet.stored_bytes(span) * EXPANSION);
                let [before, after] = self.before_and_after(number, file, span, &columns)?;
                compare(&before, &after)
            },
        )
    }

    /// Gives all the files of the table afterwards. `rules` are the table's own, whose fingerprints the files carry.
    pub fn overwrite(self, rules: &CompiledRules, output: &UncommittedFiles) -> Result<Vec<FileEntry>> {
        let job = self.job;
        let mut numbers = 0..;
        let numbered = self.files.iter().map(|file| (file, numbers.by_ref().take(file.spans.len()).collect_vec()));
        let touched =
            numbered.filter(|(_, numbers)| numbers.iter().any(|number| self.is_touched(*number))).collect_vec();
        let keys = self.files.iter().map(|file| file.rows() as usize).sum();
        let sinks = Sinks::new(rules, output, job.tuning.file_rows(keys), job.scratch.budget());
        let tasks = touched.iter().flat_map(|(file, numbers)| {
            numbers.iter().zip(&file.spans).map(move |(number, span)| (*number, *file, span))
        });
        tasks.clone().for_each(|(_, file, span)| file.prefetch(span, &rules.layout.all_columns(), true));
        in_parallel(tasks, |(number, file, span)| self.write_span(number, file, span, rules, &sinks))?;
        let is_kept = |entry: &&FileEntry| touched.iter().all(|(file, _)| file.entry.add.path != entry.add.path);
        let files = job.files.iter().filter(is_kept).cloned().chain(sinks.finish()?).collect();
        // The executors of a cluster may be the next to read them.
        output.wait_for_uploads().map(|()| files)
    }

    fn write_span(
        &self,
        number: usize,
        file: &DataFile,
        span: &Span,
        rules: &CompiledRules,
        sinks: &Sinks,
    ) -> Result<()> {
        let _permit = self.job.scratch.budget().admit(file.parquet.stored_bytes(span) * EXPANSION);
        let layout = &rules.layout;
        let columns = self.columns()?;
        let [_, after] = self.before_and_after(number, file, span, &columns)?;
        let mut values: HashMap<_, _> = columns.into_iter().zip(after).collect();
        let fingerprints = match sinks.open.has_fingerprints() {
            // Under `timestamp`, a change log's fingerprints may cover an overwritten column.
            true if rules
                .checked
                .iter()
                .any(|checked| self.job.compiled.checked.iter().any(|own| own.name == checked.name)) =>
            {
                None
            }
            true => scan::stored_fingerprints(rules, file, span)?,
            false => Some(Vec::new()),
        };
        let is_copied = file.can_be_copied() && sinks.open.is_worth_a_group(span.rows.len());
        if let Some(fingerprints) = fingerprints.filter(|_| is_copied) {
            let mut chunks = Vec::new();
            for column in layout.all_columns() {
                let new = values.remove(&column);
                if let Some(chunk) = new.is_none().then(|| file.chunk(span, column)).transpose()?.flatten() {
                    chunks.push(chunk);
                    continue;
                }
                let mut encoder = sinks.open.encoder(column);
                encoder.push(
                    &new.map_or_else(|| whole_columns(file, span, &[column]).map(|mut only| only.remove(0)), Ok)?,
                )?;
                chunks.extend(encoder.finish()?);
            }
            sinks.open.append(sinks.open.take_file()?, span.rows.len(), chunks, fingerprints)?;
        } else {
            let others = layout.all_columns().into_iter().filter(|column| !values.contains_key(column)).collect_vec();
            values.extend(others.iter().copied().zip(whole_columns(file, span, &others)?));
            let columns = values.into_iter().sorted_by_key(|(column, _)| *column).map(|(_, values)| values);
            let batch = RecordBatch::try_new(layout.schema.clone(), columns.collect())?;
            let remaining = file.remaining_rows(span).map(|rows| take_record_batch(&batch, &UInt32Array::from(rows)));
            sinks.push(&remaining.transpose()?.unwrap_or(batch))?;
        }
        file.forget_span(span);
        Ok(())
    }
}

/// Masked rows too.
fn whole_columns(file: &DataFile, span: &Span, columns: &[usize]) -> Result<Vec<ArrayRef>> {
    let batches: Vec<_> = file.read(span, columns, None)?.try_collect()?;
    let whole =
        |column| concat(&batches.iter().map(|batch| batch.column(column).as_ref()).collect::<Vec<&dyn Array>>());
    Ok((0..columns.len()).map(whole).try_collect()?)
}

/// For each part of the extract, three numbers for each of its rows that differs: the row, and its version's span and row.
fn pair(
    job: &Job,
    stored: &[ShuffleBlock],
    observed: &[ShuffleBlock],
    partition: usize,
    spares_newer: bool,
) -> Result<(ShuffleBlock, Totals)> {
    let read = |blocks: &[ShuffleBlock]| blocks.iter().map(|block| block.read(partition)).collect::<Result<Vec<_>>>();
    let [stored, observed] = [read(stored)?, read(observed)?];
    let mut chosen = rows_that_count(job, &observed);
    let mut pairs = Buckets::new(observed.len(), 0);
    let mut totals = Totals::default();
    for (span, bytes) in (0u32..).zip(&stored) {
        for version in Record::read_all(bytes).filter(|version| version.end.is_none() && !version.is_deleted) {
            let Some((part, row)) = chosen.remove(version.key).filter(|(_, row)| !row.is_deleted) else {
                totals.only_in_table += 1;
                continue;
            };
            let is_same = row.fingerprint == version.fingerprint || row.rounded_fingerprint == version.fingerprint;
            if !is_same && !(spares_newer && is_older(job, &row, &version)?) {
                totals.differing += 1;
                pairs.0[part as usize].extend([row.row, span, version.row].into_iter().flat_map(u32::to_le_bytes));
            }
        }
    }
    let step = &job.steps[0];
    let is_erased = |row: &Record| Some(step.as_of) <= job.erased_keys.until(job.compiled, row.key, step.written);
    totals.only_in_extract = chosen.values().filter(|(_, row)| !row.is_deleted && !is_erased(row)).count() as u64;
    Ok((pairs.finish(job.scratch)?, totals))
}

/// For each key, its preferred row or its last event, with that one's part.
fn rows_that_count<'a>(job: &Job, parts: &'a [impl AsRef<[u8]>]) -> HashMap<&'a [u8], (u32, Record<'a>)> {
    let step = &job.steps[0];
    let records =
        (0..).zip(parts).flat_map(|(part, bytes)| Record::read_all(bytes.as_ref()).map(move |record| (part, record)));
    if job.policy.is_log {
        let mut fold = LogFold::new(job.policy, step.markers.order(job.rules), step.as_of, Micros::MIN);
        let events = records.map(|(part, record)| (record.key, Event::new(part, record, step.markers, &[])));
        let last = |(key, events): (_, Vec<Event<'a>>)| {
            let event = &events[fold.sorted(&events).pop()?];
            Some((key, (event.part, event.record)))
        };
        return events.into_group_map().into_iter().filter_map(last).collect();
    }
    let bytes: usize = parts.iter().map(|bytes| bytes.as_ref().len()).sum();
    let mut chosen = HashMap::with_capacity(bytes / scan::RECORD_BYTES);
    for (part, record) in records {
        let best = chosen.entry(record.key).or_insert((part, record));
        if record.order < best.1.order {
            *best = (part, record);
        }
    }
    chosen
}

fn is_older(job: &Job, row: &Record, version: &Record) -> Result<bool> {
    // A version that was dated in the future must not shut out what comes before that date.
    if version.updated_at > Some(job.steps[0].as_of + CLOCK_TOLERANCE) {
        return Ok(false);
    }
    let hidden = job.hidden_events.event(job.compiled.key_digest(row.key))?.map(|event| event.time);
    // Another engine may have rounded the stored time up to a millisecond.
    let stored = version.updated_at.map(|time| if job.policy.has_cut_times { time - 500 } else { time });
    Ok(row.updated_at.is_some() && row.updated_at < stored.max(hidden))
}
