//! What some rows of a change log say about all its keys: a truncate, and the rows of a full load.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, TimestampMicrosecondType};
use serde::{Deserialize, Serialize};

use super::compiled_rules::{CompiledRules, inputs};
use super::match_result::Position;
use super::sequence::Sequences;
use crate::extract::Extract;
use crate::model::{Micros, Result, Rules};
use crate::parallel::in_parallel;
use crate::scd::CLOCK_TOLERANCE;
use crate::scd::change_log::LogOrder;
use crate::values::{cast, types};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogMarkers {
    /// In the order of the files.
    pub truncates: Vec<Truncate>,
    /// The parts that come from the files of a full load, ascending.
    pub load_parts: Vec<u32>,
    /// The times of the first and the last row of a full load.
    pub load_times: Option<(Micros, Micros)>,
    /// The table has had a full load before.
    pub is_reload: bool,
    /// The reload is all there, so a key that it lacks has been deleted.
    pub deletes_absent_keys: bool,
    /// The latest such time in this extract or an earlier one.
    pub loaded_until: Option<Micros>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Truncate {
    /// Its part is counted within the extract.
    pub position: Position,
    pub time: Option<Micros>,
    pub sequence: Vec<u8>,
}

/// Debezium's column of operations, as its flattened events and its envelopes name it.
fn operation_column(extract: &Extract) -> Option<usize> {
    let fields = extract.schema().fields();
    let is_envelope = types::find_field(fields, "source").is_some_and(|source| fields[source].data_type().is_nested());
    let column = types::find_field(fields, "__op").or(types::find_field(fields, "op").filter(|_| is_envelope));
    column.filter(|column| *fields[*column].data_type() == DataType::Utf8View)
}

impl LogMarkers {
    pub fn order(&self, rules: &Rules) -> LogOrder {
        LogOrder { by_sequence: !rules.sequence_by.is_empty(), loaded_until: self.loaded_until.unwrap_or(Micros::MIN) }
    }

    /// `is_load` says whether a file is one of a full load. A row of a Debezium snapshot says so itself.
    pub fn find(
        compiled: &CompiledRules,
        extract: &Extract,
        is_load: impl Fn(&str) -> bool,
        now: Micros,
    ) -> Result<Self> {
        let parts = 0..extract.parts().len() as u32;
        let load_parts: Vec<_> = parts.clone().filter(|part| is_load(extract.file_of(*part as usize))).collect();
        let operation = operation_column(extract);
        let terms = compiled.updated_at.iter().chain(compiled.order.iter().map(|(term, _)| term));
        let columns: Vec<_> = operation.into_iter().chain(inputs(terms, extract.schema())).collect();
        let look = |part: u32| {
            let is_load = load_parts.binary_search(&part).is_ok();
            let mut found = Self::default();
            let mut first = 0;
            if operation.is_some() || is_load {
                for batch in extract.read(part as usize, &columns, None)? {
                    let batch = batch?;
                    found.look_at(&batch, (part, first), operation.is_some(), is_load, compiled, now)?;
                    first += batch.num_rows() as u32;
                }
            }
            Ok(found)
        };
        let mut all = Self::default();
        for found in in_parallel(parts, look)? {
            all.truncates.extend(found.truncates);
            found.load_times.into_iter().flat_map(<[Micros; 2]>::from).for_each(|time| all.add_load_time(time));
        }
        Ok(Self { load_parts, ..all })
    }

    /// The batch starts at `position`, and its first column is that of the operations if it `has_operations`.
    fn look_at(
        &mut self,
        batch: &RecordBatch,
        (part, first): Position,
        has_operations: bool,
        is_load: bool,
        compiled: &CompiledRules,
        now: Micros,
    ) -> Result<()> {
        let operations = has_operations.then(|| batch.column(0).as_string_view());
        let is = |row: usize, name: &str| operations.is_some_and(|all| all.is_valid(row) && all.value(row) == name);
        if !is_load && !(0..batch.num_rows()).any(|row| is(row, "t") || is(row, "r")) {
            return Ok(());
        }
        let times = compiled.updated_at.as_ref().map(|time| time.evaluate(batch)).transpose()?;
        // The scan refuses what is no time.
        let times = times.and_then(|times| cast::lossless(&times, &types::instant(), compiled.zone).ok());
        let times = times.iter().flat_map(|times| times.as_primitive::<TimestampMicrosecondType>());
        for (row, time) in times.enumerate() {
            if is(row, "t") {
                let sequence = Sequences::of(compiled, &batch.slice(row, 1))?.get(0).to_vec();
                self.truncates.push(Truncate { position: (part, first + row as u32), time, sequence });
            } else if let Some(time) = time.filter(|time| (is_load || is(row, "r")) && *time <= now + CLOCK_TOLERANCE) {
                self.add_load_time(time);
            }
        }
        Ok(())
    }

    fn add_load_time(&mut self, time: Micros) {
        self.load_times = Some(self.load_times.map_or((time, time), |(first, last)| (first.min(time), last.max(time))));
    }

    #[inline]
    pub(super) fn is_truncate(&self, position: Position) -> bool {
        self.truncates.binary_search_by_key(&position, |truncate| truncate.position).is_ok()
    }

    /// Whether a key may end though it has no event.
    pub(super) fn reach_every_key(&self) -> bool {
        !self.truncates.is_empty() || self.deletes_absent_keys
    }
}
