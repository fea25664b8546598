//! Filling in the values for which a change log has only [Debezium's placeholder](crate::values::placeholder).
//!
//! Each takes the value that its key had before: from an earlier event of the extract, or from the open version. An update of
//! the key itself comes as a delete and an insert at one place in the log, and the insert then takes the deleted key's value.

use std::collections::{BTreeMap, HashMap, HashSet};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::compute::{concat, interleave};
use arrow::datatypes::{DataType, TimestampMicrosecondType};
use itertools::Itertools;

use super::compiled_rules::{CompiledRules, inputs};
use super::key::EncodedKeys;
use super::log_markers::Truncate;
use super::match_result::Position;
use super::sequence::Sequences;
use crate::extract::Extract;
use crate::model::{Micros, Result};
use crate::parallel::in_parallel;
use crate::scd::Observation;
use crate::scd::change_log::{EventKind, LogEvent, LogFold};
use crate::storage::Scratch;
use crate::table::{DataFile, FileEntry, Layout, open_each};
use crate::values::placeholder::{may_hold_placeholder, placeholders};
use crate::values::{cast, types};

/// Where a row is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Row {
    /// By the numbers of its file and span, and its offset.
    Stored(usize, usize, u32),
    New(Position),
}

#[derive(Clone)]
struct Event {
    row: Row,
    key: Vec<u8>,
    is_deleted: bool,
    time: Option<Micros>,
    sequence: Vec<u8>,
}

impl LogEvent for Event {
    fn observation(&self) -> Observation {
        Observation::Delete { updated_at: self.time }
    }

    fn sequence(&self) -> &[u8] {
        &self.sequence
    }

    fn file_date(&self) -> Option<Micros> {
        None
    }

    fn kind(&self) -> EventKind {
        EventKind::Change
    }
}

pub struct UnchangedValues<'a> {
    pub compiled: &'a CompiledRules,
    pub files: &'a [FileEntry],
    /// The layout that the files were written under.
    pub stored_layout: &'a Layout,
    pub truncates: &'a [Truncate],
    pub scratch: &'a Scratch,
}

impl UnchangedValues<'_> {
    /// Gives the name of each column in which some had no earlier value and became NULL, with their number.
    pub fn fill(&self, extract: &mut Extract, fold: LogFold) -> Result<Vec<(String, usize)>> {
        let missing = self.find_placeholders(extract)?;
        if missing.is_empty() {
            return Ok(Vec::new());
        }
        let rows: HashSet<_> = missing.values().flatten().copied().map(Row::New).collect();
        let mut lacking = self.new_events(extract, |row, _, is_deleted| !is_deleted && rows.contains(&row))?;
        lacking.sort_by_key(|event| event.row);
        let old_keys = self.old_keys(extract, &lacking)?;
        let keys: HashSet<_> = lacking.iter().chain(old_keys.values()).map(|event| event.key.as_slice()).collect();
        let files = open_each(self.files.iter().filter(|file| file.may_hold_open(self.stored_layout)), |file| {
            self.compiled.open(file, self.scratch)
        })?;
        let mut events = self.stored_events(&files, &keys)?;
        events.extend(self.new_events(extract, |_, key, _| keys.contains(key))?);

        let deletes: HashSet<_> = events.iter().filter(|event| event.is_deleted).map(|event| event.row).collect();
        let before = self.predecessors(events, &old_keys, fold);

        let mut unknown = Vec::new();
        for (column, positions) in missing {
            let lacks: HashSet<_> = positions.iter().copied().map(Row::New).collect();
            let sources = sources(&lacks, &deletes, &before);
            let is_unknown = |event: &&Event| lacks.contains(&event.row) && sources[&event.row].is_none();
            let count = lacking.iter().filter(is_unknown).count();
            unknown.extend((count > 0).then(|| (extract.schema().field(column).name().clone(), count)));
            for (part, positions) in &positions.iter().chunk_by(|(part, _)| *part) {
                let filled = positions.map(|position| (position.1, sources[&Row::New(*position)])).collect_vec();
                self.replace(extract, &files, part as usize, column, &filled)?;
            }
        }
        Ok(unknown)
    }

    /// For each event, the row whose values its key had just before.
    fn predecessors(&self, events: Vec<Event>, old_keys: &HashMap<Row, Event>, mut fold: LogFold) -> HashMap<Row, Row> {
        let truncates = self.truncates.iter().map(|truncate| Event {
            row: Row::New(truncate.position),
            key: Vec::new(),
            is_deleted: true,
            time: truncate.time,
            sequence: truncate.sequence.clone(),
        });
        let mut before = HashMap::new();
        for (key, mut events) in events.into_iter().into_group_map_by(|event| event.key.clone()) {
            events.extend(truncates.clone());
            events.sort_by_key(|event| event.row);
            let mut last = None;
            let mut is_live = false;
            for event in fold.sorted(&events).into_iter().map(|position| &events[position]) {
                let old_key = old_keys.get(&event.row).filter(|_| !is_live);
                before.extend(old_key.map(|delete| delete.row).or(last).map(|row| (event.row, row)));
                last = (event.key == key).then_some(event.row);
                is_live = !event.is_deleted;
            }
        }
        before
    }

    /// By column, in the order of the files.
    fn find_placeholders(&self, extract: &Extract) -> Result<BTreeMap<usize, Vec<Position>>> {
        let columns = extract.schema().fields().iter().positions(|field| may_hold_placeholder(field.data_type()));
        let columns = columns.collect_vec();
        let found = in_parallel(0..extract.parts().len(), |part| {
            let mut found = Vec::new();
            let mut first = 0;
            for batch in extract.read(part, &columns, None)? {
                let batch = batch?;
                for (column, values) in columns.iter().zip(batch.columns()) {
                    found.extend(
                        placeholders(values).into_iter().map(|row| (*column, (part as u32, (first + row) as u32))),
                    );
                }
                first += batch.num_rows();
            }
            Ok(found)
        })?;
        Ok(found.into_iter().flatten().into_group_map().into_iter().collect())
    }

    /// For each of the `lacking` events that may be the second half of an update of the key, the first half.
    fn old_keys(&self, extract: &Extract, lacking: &[Event]) -> Result<HashMap<Row, Event>> {
        let deletes = self.new_events(extract, |_, _, is_deleted| is_deleted)?;
        let by_place = deletes.iter().into_group_map_by(|event| (event.time, event.sequence.as_slice()));
        let old_key = |event: &Event| {
            let deletes = by_place.get(&(event.time, event.sequence.as_slice()))?;
            let others = deletes.iter().filter(|delete| delete.key != event.key).collect_vec();
            // Where the deletes of several keys share a place, only the one in the row before is known to belong.
            let Row::New((part, row)) = event.row else { return None };
            let row_before = others.iter().find(|delete| delete.row == Row::New((part, row.wrapping_sub(1))));
            let delete =
                row_before.or(others.first().filter(|_| others.iter().map(|delete| &delete.key).all_equal()))?;
            Some((event.row, Event::clone(delete)))
        };
        Ok(lacking.iter().filter_map(old_key).collect())
    }

    /// The extract's events that are `wanted`, given their row, their key and whether they are deletes.
    fn new_events(&self, extract: &Extract, wanted: impl Fn(Row, &[u8], bool) -> bool + Sync) -> Result<Vec<Event>> {
        let compiled = self.compiled;
        let columns = inputs(compiled.on_extract(), extract.schema());
        let of_part = |part: usize| {
            let mut events = Vec::new();
            let mut first = 0;
            for batch in extract.read(part, &columns, None)? {
                let batch = batch?;
                // The scan refuses a value of the wrong kind.
                let evaluate = |setting: &Option<crate::sql::Expression>, to: &DataType| -> Result<ArrayRef> {
                    let values = setting.as_ref().map(|setting| setting.evaluate(&batch)).transpose()?;
                    let values = values.and_then(|values| cast::lossless(&values, to, compiled.zone).ok());
                    Ok(values.unwrap_or_else(|| new_null_array(to, batch.num_rows())))
                };
                let times = evaluate(&compiled.updated_at, &types::instant())?;
                let deletes = evaluate(&compiled.deleted_when, &DataType::Boolean)?;
                let describe = |index: usize, key: &[u8]| {
                    let row = Row::New((part as u32, (first + index) as u32));
                    let is_deleted = deletes.is_valid(index) && deletes.as_boolean().value(index);
                    wanted(row, key, is_deleted).then_some((row, is_deleted))
                };
                self.add_events(&batch, &times, describe, &mut events)?;
                first += batch.num_rows();
            }
            Ok(events)
        };
        Ok(in_parallel(0..extract.parts().len(), of_part)?.concat())
    }

    /// The open versions of the `keys`.
    fn stored_events(&self, files: &[DataFile], keys: &HashSet<&[u8]>) -> Result<Vec<Event>> {
        let layout = self.stored_layout;
        let terms = self.compiled.key.iter().chain(self.compiled.order.iter().map(|(term, _)| term));
        let columns = [vec![layout.valid_to, layout.updated_at], inputs(terms, &layout.schema)].concat();
        let spans =
            files.iter().enumerate().flat_map(|(file, stored)| (0..stored.spans.len()).map(move |span| (file, span)));
        let of_span = |(number, index): (usize, usize)| {
            let file = &files[number];
            let span = &file.spans[index];
            let mut events = Vec::new();
            let mut first = 0;
            for batch in file.read(span, &columns, None)? {
                let batch = batch?;
                let ends = batch.column(0).as_primitive::<TimestampMicrosecondType>();
                let describe = |row: usize, key: &[u8]| {
                    let is_open = layout.end(ends.is_valid(row).then(|| ends.value(row))).is_none();
                    let is_masked = || file.removed_rows.contains(span.first_row + (first + row) as u64);
                    (is_open && keys.contains(key) && !is_masked())
                        .then_some((Row::Stored(number, index, (first + row) as u32), false))
                };
                self.add_events(&batch, batch.column(1), describe, &mut events)?;
                first += batch.num_rows();
            }
            Ok(events)
        };
        Ok(in_parallel(spans, of_span)?.concat())
    }

    /// `describe` gives a wanted row's place, and whether it is a delete.
    fn add_events(
        &self,
        batch: &RecordBatch,
        times: &ArrayRef,
        describe: impl Fn(usize, &[u8]) -> Option<(Row, bool)>,
        events: &mut Vec<Event>,
    ) -> Result<()> {
        let mut keys = EncodedKeys::default();
        self.compiled.keys(batch, &mut keys)?;
        let sequences = Sequences::of(self.compiled, batch)?;
        for (index, time) in times.as_primitive::<TimestampMicrosecondType>().iter().enumerate() {
            if let Some((row, is_deleted)) = describe(index, keys.get(index)) {
                events.push(Event {
                    row,
                    key: keys.get(index).into(),
                    is_deleted,
                    time,
                    sequence: sequences.get(index).into(),
                });
            }
        }
        Ok(())
    }

    /// Gives some rows of a part the values of other rows, or NULL.
    fn replace(
        &self,
        extract: &mut Extract,
        files: &[DataFile],
        part: usize,
        column: usize,
        filled: &[(u32, Option<Row>)],
    ) -> Result<()> {
        let field = extract.schema().field(column).clone();
        let stored_column = self.stored_layout.schema.index_of(field.name())?;
        let joined = |batches: crate::columnar::Batches| -> Result<ArrayRef> {
            let batches: Vec<_> = batches.try_collect()?;
            Ok(concat(&batches.iter().map(|batch| batch.column(0).as_ref()).collect_vec())?)
        };
        let mut arrays = vec![joined(extract.read(part, &[column], None)?)?, new_null_array(field.data_type(), 1)];
        let mut found = HashMap::new();
        let unit = |row: &Row| match *row {
            Row::Stored(file, span, offset) => (Row::Stored(file, span, 0), offset),
            Row::New((part, offset)) => (Row::New((part, 0)), offset),
        };
        let sources = filled.iter().filter_map(|(_, source)| *source).sorted().dedup().collect_vec();
        for rows in sources.chunk_by(|a, b| unit(a).0 == unit(b).0) {
            let offsets = rows.iter().map(|row| unit(row).1).collect_vec();
            let values = joined(match rows[0] {
                Row::Stored(file, span, _) => {
                    files[file].read(&files[file].spans[span], &[stored_column], Some(&offsets))?
                }
                Row::New((part, _)) => extract.read(part as usize, &[column], Some(&offsets))?,
            })?;
            // 0.1.0 stored the placeholder.
            let unknown = placeholders(&values);
            let known = rows.iter().enumerate().filter(|(index, _)| unknown.binary_search(index).is_err());
            found.extend(known.map(|(index, row)| (*row, (arrays.len(), index))));
            arrays.push(values);
        }
        let mut picks = (0..arrays[0].len()).map(|row| (0, row)).collect_vec();
        for (row, source) in filled {
            picks[*row as usize] = source.and_then(|source| found.get(&source).copied()).unwrap_or((1, 0));
        }
        let values = interleave(&arrays.iter().map(AsRef::as_ref).collect_vec(), &picks)?;
        extract.replace(part, column, &values, self.scratch)
    }
}

/// For each of the rows that `lack` a value, the nearest before it that has one.
fn sources(lack: &HashSet<Row>, deletes: &HashSet<Row>, before: &HashMap<Row, Row>) -> HashMap<Row, Option<Row>> {
    let mut sources = HashMap::new();
    for start in lack {
        let mut path = Vec::new();
        let mut source = Some(*start);
        while let Some(row) = source.filter(|row| lack.contains(row) || deletes.contains(row)) {
            if let Some(known) = sources.get(&row) {
                source = *known;
                break;
            }
            // Marking it now also ends a path that leads back to it.
            sources.insert(row, None);
            path.push(row);
            source = before.get(&row).copied();
        }
        sources.extend(path.into_iter().map(|row| (row, source)));
    }
    sources
}
