//! A data file's statistics in the log. A missing bound is safe, and a wrong one loses rows.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Decimal128Type, Int64Type, Schema};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::file::metadata::ParquetMetaData;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::model::time::{self, DAY};
use crate::model::{Micros, Result};

const MILLISECOND: Micros = 1000;
/// The years 1 to 9999, which every reader can parse.
const WRITABLE_TIMES: std::ops::Range<Micros> = -719_162 * DAY..2_932_897 * DAY;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FileStatistics {
    /// Counts masked rows too.
    pub num_records: u64,
    #[serde(default)]
    pub min_values: Map<String, Value>,
    #[serde(default)]
    pub max_values: Map<String, Value>,
    #[serde(default)]
    pub null_count: Map<String, Value>,
    /// False once a deletion vector has masked rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tight_bounds: Option<bool>,
}

impl FileStatistics {
    /// `None` without a count of rows, as for a file that another engine added with no statistics.
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Sums up the row groups of a file whose columns are `schema`.
    pub fn from_footer(footer: &ParquetMetaData, schema: &Schema) -> Result<Self> {
        let mut statistics = Self { num_records: footer.file_metadata().num_rows() as u64, ..Self::default() };
        for field in schema.fields().iter().filter(|field| !field.data_type().is_nested()) {
            let name = field.name();
            let column = StatisticsConverter::try_new(name, schema, footer.file_metadata().schema_descr())?
                .with_missing_null_counts_as_zero(false);
            let nulls = column.row_group_null_counts(footer.row_groups())?;
            let Some(total) = nulls.iter().sum::<Option<u64>>() else { continue };
            statistics.null_count.insert(name.clone(), total.into());

            let groups = footer.row_groups().iter().zip(nulls.values());
            let with_values: Vec<_> =
                groups.filter(|(group, nulls)| group.num_rows() as u64 > **nulls).map(|(g, _)| g).collect();
            let lows = column.row_group_mins(with_values.iter().copied())?;
            let highs = column.row_group_maxes(with_values.iter().copied())?;
            if let (Some(low), Some(high)) = (bound(&lows, false), bound(&highs, true)) {
                statistics.min_values.insert(name.clone(), low);
                statistics.max_values.insert(name.clone(), high);
            }
        }
        Ok(statistics)
    }

    pub fn keep_only(&mut self, columns: &Schema) {
        for by_column in [&mut self.min_values, &mut self.max_values, &mut self.null_count] {
            by_column.retain(|name, _| columns.index_of(name).is_ok());
        }
    }

    pub fn integer_bounds(&self, column: &str) -> Option<std::ops::RangeInclusive<i64>> {
        Some(self.min_values.get(column)?.as_i64()?..=self.max_values.get(column)?.as_i64()?)
    }

    pub fn nulls(&self, column: &str) -> Option<u64> {
        self.null_count.get(column)?.as_u64()
    }

    /// No time in the column lies outside these.
    pub fn time_bounds(&self, column: &str) -> Option<(Micros, Micros)> {
        let parse = |bounds: &Map<String, Value>| time::parse(bounds.get(column)?.as_str()?);
        parse(&self.min_values).zip(parse(&self.max_values))
    }
}

/// The least or greatest of the row groups' bounds. Floats are left out, since Parquet's bounds ignore NaN, and so are
/// fractions, which JSON readers round.
fn bound(bounds: &ArrayRef, is_upper: bool) -> Option<Value> {
    fn pick<T: Ord>(values: impl Iterator<Item = Option<T>>, is_upper: bool) -> Option<T> {
        let values = values.collect::<Option<Vec<T>>>()?.into_iter();
        if is_upper { values.max() } else { values.min() }
    }
    let number =
        || pick(arrow::compute::cast(bounds, &DataType::Int64).ok()?.as_primitive::<Int64Type>().iter(), is_upper);
    let text = |time: Micros, layout: &str| {
        let time = chrono::DateTime::from_timestamp_micros(time).filter(|_| WRITABLE_TIMES.contains(&time))?;
        Some(time.format(layout).to_string().into())
    };
    match bounds.data_type() {
        DataType::Utf8View => pick(bounds.as_string_view().iter(), is_upper).map(Value::from),
        DataType::Decimal128(_, 0) => {
            let whole = pick(bounds.as_primitive::<Decimal128Type>().iter(), is_upper)?;
            (whole.unsigned_abs() < 1 << 53).then(|| (whole as i64).into())
        }
        DataType::Date32 => text(number()?.checked_mul(DAY)?, "%Y-%m-%d"),
        DataType::Timestamp(_, zone) => {
            // The log holds milliseconds. Rounding outwards is right whether or not a reader allows for that.
            let outwards = number()?.checked_add(if is_upper { MILLISECOND - 1 } else { 0 })?;
            let layout = if zone.is_some() { "%Y-%m-%dT%H:%M:%S%.3fZ" } else { "%Y-%m-%dT%H:%M:%S%.3f" };
            text(outwards.div_euclid(MILLISECOND).checked_mul(MILLISECOND)?, layout)
        }
        other if other.is_signed_integer() => number().map(Value::from),
        _ => None,
    }
}
