//! Turning the rows of another tool's history into versions.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray, TimestampMicrosecondArray, new_null_array};
use arrow::datatypes::{DataType, FieldRef, Schema, TimestampMicrosecondType};
use chrono_tz::Tz;
use itertools::Itertools;
use regex::Regex;

use crate::engine::CompiledRules;
use crate::model::time::{self, DAY};
use crate::model::{Error, Micros, Result, Rules, same_name};
use crate::sql::Expression;
use crate::table::{Layout, deleted_flag};
use crate::values::text_format::TextFormat;
use crate::values::times::{instant_of, wall_of};
use crate::values::{cast, types};

/// dbt users mark open versions with a day in one of the last years, and no real version ends then.
const SENTINELS_FROM: Micros = 32_503_680_000 * time::SECOND;

pub fn layout_of(history: &Schema, rules: &Rules) -> Result<Layout> {
    // dbt-spark leaves the columns of its MERGE in the table.
    static HELPER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?i)^dbt_(change_type|unique_key(_[0-9]+)?)$").expect("the pattern is valid"));
    let meta = &rules.meta;
    let has = |name: &str| types::find_field(history.fields(), name).is_some();
    if let Some(missing) = [&meta.valid_from, &meta.valid_to].into_iter().find(|name| !has(name)) {
        return Err(Error::refused(format!("there is no meta column `{missing}`"))
            .hint("nothing was written; give the history's own names under `snapshot_meta_column_names`"));
    }
    let is_data =
        |field: &&FieldRef| !meta.all().any(|name| same_name(name, field.name())) && !HELPER.is_match(field.name());
    Layout::around(&history.fields().iter().filter(is_data).cloned().collect_vec(), rules, has(&meta.is_deleted))
}

pub struct Conversion<'a> {
    pub compiled: &'a CompiledRules,
    /// The config's `updated_at`, if the history has its columns.
    pub updated_at: Option<Expression>,
    pub zone: Tz,
    /// How much later than its stated end a version ends.
    pub shift: Micros,
    /// A data column that is named like a current flag, and whether it has been one in every row so far.
    pub unnamed_flag: Option<(usize, AtomicBool)>,
}

pub fn unnamed_flag(layout: &Layout) -> Option<(usize, AtomicBool)> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        let pattern =
            r"(?i)^_*(dbt_|scd_|row_|record_)?(is_?)?(current|latest)(_?(flag|flg|ind|indicator|row|record|version))?$";
        Regex::new(pattern).expect("the pattern is valid")
    });
    let found = layout.data.iter().find(|column| NAME.is_match(layout.schema.field(**column).name()));
    found.filter(|_| layout.is_current.is_none()).map(|column| (*column, AtomicBool::new(true)))
}

fn repairable(cause: String) -> Error {
    Error::refused(cause).hint("nothing was written; repair it in a copy and import that")
}

impl Conversion<'_> {
    /// The rows in the table's columns and types.
    pub fn versions(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let layout = &self.compiled.layout;
        let given = |column: usize, to: &DataType| {
            let name = layout.schema.field(column).name();
            let position = types::find_field(batch.schema_ref().fields(), name);
            position.map(|position| self.convert(batch.column(position), name, to)).transpose()
        };
        let convert = |(column, field): (usize, &FieldRef)| {
            let to = if Some(column) == layout.is_deleted { &DataType::Boolean } else { field.data_type() };
            Ok(given(column, to)?.unwrap_or_else(|| new_null_array(to, batch.num_rows())))
        };
        let mut columns: Vec<_> = layout.schema.fields().iter().enumerate().map(convert).collect::<Result<_>>()?;
        if let Some(column) = layout.is_deleted {
            let flags = columns[column].as_boolean().iter().map(|flag| deleted_flag(flag == Some(true)));
            columns[column] = Arc::new(StringViewArray::from_iter_values(flags));
        }
        columns[layout.valid_to] = Arc::new(self.ends(columns[layout.valid_to].as_primitive())?);
        let starts = columns[layout.valid_from].clone();
        let lacks = |column: usize| {
            types::find_field(batch.schema_ref().fields(), layout.schema.field(column).name()).is_none()
        };
        if lacks(layout.updated_at) {
            let own = self
                .updated_at
                .as_ref()
                .map(|time| self.convert(&time.evaluate(batch)?, &time.name, &types::instant()));
            let own = own.transpose()?.unwrap_or_else(|| starts.clone());
            columns[layout.updated_at] =
                arrow::compute::kernels::zip::zip(&arrow::compute::is_not_null(&own)?, &own, &starts)?;
        }
        if lacks(layout.scd_id) {
            columns[layout.scd_id] = self.compiled.ids(batch, starts.as_primitive())?;
        }
        self.check_flags(&columns)?;
        Ok(RecordBatch::try_new(layout.schema.clone(), columns)?)
    }

    fn convert(&self, values: &ArrayRef, name: &str, to: &DataType) -> Result<ArrayRef> {
        let text_format = TextFormat { declared: true, ..TextFormat::in_zone(self.zone) };
        cast::spelled(values, to, &text_format)
            .map_err(|misfit| repairable(format!("the value `{}` does not fit the meta column `{name}`", misfit.value)))
    }

    fn ends(&self, stated: &TimestampMicrosecondArray) -> Result<TimestampMicrosecondArray> {
        let layout = &self.compiled.layout;
        // The mark of an open version is one spelling in every zone, and has been read in the source's like the other times.
        let is_mark =
            |end: &Micros| layout.valid_to_current.is_some() && wall_of(*end, self.zone) == layout.valid_to_current;
        let end = |stated: Option<Micros>| match layout.end(stated.filter(|end| !is_mark(end))) {
            Some(end) if end >= layout.valid_to_current.unwrap_or(SENTINELS_FROM).min(SENTINELS_FROM) => {
                let end = time::text(wall_of(end, self.zone).unwrap_or(end));
                Err(Error::refused(format!("a version ends at {end}, which looks like the mark of an open one"))
                    .hint(format_args!("nothing was written; set `dbt_valid_to_current: '{end}'`")))
            }
            // A day is not 24 hours when the clocks change.
            Some(end) if self.shift == DAY => {
                Ok(wall_of(end, self.zone).and_then(|wall| instant_of(wall + DAY, self.zone)).or(Some(end + DAY)))
            }
            end => Ok(end.map(|end| end + self.shift).or(layout.valid_to_current)),
        };
        Ok(stated.iter().map(end).collect::<Result<TimestampMicrosecondArray>>()?.with_timezone("UTC"))
    }

    /// The current flag is derived from now on, so it must say nothing that the ends do not.
    fn check_flags(&self, columns: &[ArrayRef]) -> Result<()> {
        let layout = &self.compiled.layout;
        let ends = columns[layout.valid_to].as_primitive::<TimestampMicrosecondType>();
        let tombstones = layout.is_deleted.map(|column| columns[column].as_string_view());
        let contradiction = |flags: &ArrayRef| {
            let mut rows = flags.as_boolean().iter().zip(ends).enumerate();
            rows.find(|(row, (flag, end))| {
                !crate::table::is_tombstone(tombstones, *row)
                    && flag.is_some_and(|flag| flag != layout.end(*end).is_none())
            })
            .map(|(row, (flag, _))| (row, flag == Some(true)))
        };
        if let Some((column, is_flag)) = &self.unnamed_flag {
            let flags = self.convert(&columns[*column], "", &DataType::Boolean);
            is_flag.fetch_and(
                flags.is_ok_and(|flags| flags.null_count() == 0 && contradiction(&flags).is_none()),
                Relaxed,
            );
        }
        let Some((column, (row, is_current))) =
            layout.is_current.and_then(|at| Some((at, contradiction(&columns[at])?)))
        else {
            return Ok(());
        };
        let start = time::text(columns[layout.valid_from].as_primitive::<TimestampMicrosecondType>().value(row));
        let fault = if is_current { "is current, and it has an end" } else { "is not current, and it has no end" };
        Err(repairable(format!("`{}` says that a version from {start} {fault}", layout.schema.field(column).name())))
    }
}
