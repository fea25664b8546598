//! The warehouses' type names, and the type that several values are brought to.

use std::sync::LazyLock;

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion::common::ScalarValue;
use itertools::Itertools;
use regex::Regex;

use super::differs;
use crate::model::{Dialect, Error, Result};
use crate::sql::primitives::cast::{Mode, Target, implicitly};
use crate::values::types::{instant, is_text, type_name};

/// Tables give their text as `Utf8View`, which leaves Arrow's other two types of text to mark these.
pub const JSON: DataType = DataType::LargeUtf8;
/// A string literal, or a column that has held no value. It takes the type that its place calls for.
pub const UNTYPED: DataType = DataType::Utf8;

/// The most decimal places of Postgres' `numeric` without a scale.
pub const NUMERIC_SCALE: i32 = 40;

/// Postgres' `numeric` where each value has a scale of its own, which is then not known.
pub fn numeric_of_postgres(scale: i32) -> DataType {
    DataType::Decimal256(76, scale.min(NUMERIC_SCALE) as i8)
}

pub fn is_numeric_of_postgres(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Decimal256(..))
}

/// The precision and the scale of an integer or a decimal.
pub fn digits(data_type: &DataType) -> (i32, i32) {
    match *data_type {
        DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
            (precision.into(), scale.into())
        }
        DataType::Int8 => (3, 0),
        DataType::Int16 => (5, 0),
        DataType::Int32 => (10, 0),
        _ => (20, 0),
    }
}

pub fn zoneless() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, None)
}

/// What the dialect means by `timestamp`.
pub fn timestamp(dialect: Dialect) -> DataType {
    if dialect.is_spark() || matches!(dialect, Dialect::Bigquery | Dialect::Datafusion) {
        instant()
    } else {
        zoneless()
    }
}

/// Snowflake and BigQuery have one integer and one float.
fn has_narrow_numbers(dialect: Dialect) -> bool {
    !matches!(dialect, Dialect::Snowflake | Dialect::Bigquery | Dialect::Common | Dialect::Datafusion)
}

pub fn describe(data_type: &DataType) -> String {
    match data_type {
        _ if *data_type == JSON => "json".to_owned(),
        DataType::Timestamp(_, None) => "timestamp".to_owned(),
        DataType::Timestamp(..) => "timestamp with time zone".to_owned(),
        DataType::Decimal256(..) => "numeric".to_owned(),
        DataType::Interval(_) => "interval".to_owned(),
        _ => type_name(data_type),
    }
}

/// The type in which a query's column leaves SQL.
pub fn result_type(data_type: &DataType, dialect: Dialect) -> Result<DataType> {
    Ok(match data_type {
        // This leaves 14 digits before the point, and all that Postgres gives a quotient after it.
        DataType::Decimal256(_, scale) => DataType::Decimal128(38, (*scale).min(24)),
        DataType::Timestamp(_, Some(_)) => instant(),
        DataType::Interval(_) => {
            return Err(differs(dialect, "a column of intervals").hint("take a number from it, as with `extract`"));
        }
        other => other.clone(),
    })
}

/// What a cast to a type of this name gives.
pub fn target(written: &str, mode: Mode, dialect: Dialect) -> Result<Target> {
    use DataType::{Boolean, Date32, Decimal128, Float32, Float64, Int8, Int16, Int32, Int64, Utf8View};
    use Dialect::{Bigquery, Common, Duckdb, Postgres, Redshift, Snowflake};
    static SIZES: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\(([^)]*)\)").expect("the pattern is valid"));
    let unknown = || differs(dialect, format!("the type `{}`", written.to_lowercase()));
    let sizes = SIZES.captures(written).map(|found| found[1].split(',').map(|size| size.trim().parse()).try_collect());
    let sizes: Vec<u32> = sizes.transpose().map_err(|_| unknown())?.unwrap_or_default();
    let name = SIZES.replace(written, " ").to_lowercase().split_whitespace().join(" ");
    let narrow = |data_type, wide| {
        if has_narrow_numbers(dialect) || dialect == Common && mode == Mode::Try { data_type } else { wide }
    };
    let data_type = match (name.as_str(), sizes.as_slice(), dialect) {
        ("text" | "string" | "varchar" | "nvarchar" | "character varying", [] | [_], _) => Utf8View,
        ("char" | "character", [_], Snowflake | Duckdb) => Utf8View,
        ("boolean" | "bool", [], _) => Boolean,
        ("tinyint" | "byte", [], _) => narrow(Int8, Int64),
        ("smallint" | "int2" | "short", [], _) => narrow(Int16, Int64),
        ("int" | "integer" | "int4", [], _) => narrow(Int32, Int64),
        ("bigint" | "int8" | "int64" | "long", [], _) => Int64,
        ("double" | "double precision" | "float8" | "float64", [], _) | ("float", [], Postgres | Redshift) => Float64,
        ("float" | "real" | "float4", [], _) if dialect != Common => narrow(Float32, Float64),
        ("decimal" | "numeric", [], Postgres) => numeric_of_postgres(NUMERIC_SCALE),
        ("decimal" | "numeric" | "number", [], Snowflake) => Decimal128(38, 0),
        ("decimal" | "numeric", [], Bigquery) => Decimal128(38, 9),
        ("decimal" | "numeric", [], Redshift) => Decimal128(18, 0),
        ("decimal" | "numeric", [], Duckdb) => Decimal128(18, 3),
        ("decimal" | "numeric", [], _) if dialect.is_spark() => Decimal128(10, 0),
        ("decimal" | "numeric" | "number" | "dec", [precision @ 1..=38], _) => Decimal128(*precision as u8, 0),
        ("decimal" | "numeric" | "number" | "dec", [precision @ 1..=38, scale], _) if scale <= precision => {
            Decimal128(*precision as u8, *scale as i8)
        }
        ("date", [], _) => Date32,
        ("timestamp", [] | [6..=9], _) => timestamp(dialect),
        ("datetime" | "timestamp_ntz" | "timestampntz" | "timestamp without time zone", [] | [6..=9], _) => zoneless(),
        ("timestamptz" | "timestamp_tz" | "timestamp_ltz" | "timestamp with time zone", [] | [6..=9], _) => instant(),
        ("interval", [], Postgres | Redshift | Duckdb) => DataType::Interval(IntervalUnit::MonthDayNano),
        ("json", [], Postgres | Duckdb | Snowflake | Bigquery) | ("jsonb", [], Postgres) => JSON,
        ("uuid", [], Postgres | Duckdb) => Utf8View,
        _ => return Err(unknown()),
    };
    let has_length = data_type == Utf8View && dialect != Duckdb && !dialect.is_spark();
    let length = sizes.first().map(|length| *length as usize).filter(|_| has_length);
    Ok(Target { data_type, length, is_jsonb: name == "jsonb", is_uuid: name == "uuid", mode })
}

/// A value whose type may have to give way to those beside it.
#[derive(Clone, Debug)]
pub struct Operand {
    pub data_type: DataType,
    pub literal: Option<ScalarValue>,
}

impl Operand {
    fn text(&self) -> Option<&str> {
        self.literal.as_ref()?.try_as_str()?
    }

    /// Its type in the warehouse, where that of a number's literal depends on its size and its neighbours.
    pub fn type_beside(&self, others: &[Self], dialect: Dialect) -> DataType {
        let meets_decimal = others.iter().any(|other| other.data_type.is_decimal());
        match (&self.literal, &self.data_type) {
            (Some(ScalarValue::Int64(Some(value))), _) if meets_decimal && dialect.is_spark() => {
                DataType::Decimal128(value.unsigned_abs().to_string().len() as u8, 0)
            }
            (Some(ScalarValue::Int64(Some(value))), _)
                if has_narrow_numbers(dialect) && i32::try_from(*value).is_ok() =>
            {
                DataType::Int32
            }
            (Some(_), DataType::Float64) if meets_decimal && dialect == Dialect::Bigquery => {
                DataType::Decimal128(38, 9)
            }
            (_, DataType::UInt64) => DataType::Decimal128(20, 0),
            (_, DataType::Float32) if matches!(dialect, Dialect::Snowflake | Dialect::Bigquery) => DataType::Float64,
            (_, from) if from.is_integer() && !has_narrow_numbers(dialect) => DataType::Int64,
            (_, from) => from.clone(),
        }
    }

    /// A column may be anything until its values are read.
    pub fn can_be(&self, to: &DataType, dialect: Dialect) -> bool {
        let converts =
            |literal: &ScalarValue| literal.to_array().is_ok_and(|array| implicitly(&array, to, dialect).is_ok());
        self.text() != Some("") && self.literal.as_ref().is_none_or(converts)
    }

    /// The type of the number that a string literal spells.
    pub fn number_in_text(&self, dialect: Dialect) -> Option<DataType> {
        let text = self.text()?.trim();
        let scale = text.split_once('.').map(|(_, fraction)| fraction.len().min(18) as i8);
        let to = scale.map_or(DataType::Int64, |scale| DataType::Decimal128(text.len().min(38) as u8, scale));
        // Spark takes any text beside a number for a double or a bigint, and Snowflake rounds it.
        Some(to).filter(|to| self.can_be(to, dialect) && (scale.is_none() || !dialect.is_spark()))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Comparison,
    /// One of the values is the result, as in CASE or UNION.
    Choice,
}

pub fn common_type(operands: &[Operand], purpose: Purpose, dialect: Dialect) -> Result<DataType> {
    let typed = operands.iter().filter(|operand| !operand.data_type.is_null());
    let (texts, others): (Vec<_>, Vec<_>) = typed.partition(|operand| is_text(&operand.data_type));
    let mut types = others.iter().map(|operand| operand.type_beside(operands, dialect));
    let Some(first) = types.next() else {
        let all_are = |wanted| texts.iter().all(|operand| operand.data_type == wanted);
        return match dialect {
            _ if texts.is_empty() => Ok(DataType::Null),
            _ if all_are(UNTYPED) && texts.iter().all(|operand| operand.literal.is_none()) => Ok(UNTYPED),
            _ if all_are(JSON) => Ok(JSON),
            Dialect::Snowflake => Ok(DataType::Utf8View),
            _ if texts.iter().any(|operand| operand.data_type == JSON) => Err(mismatch(&JSON, &UNTYPED, dialect)),
            _ => Ok(DataType::Utf8View),
        };
    };
    let mut common =
        types.try_fold(first, |a, b| wider(&a, &b, purpose, dialect).ok_or_else(|| mismatch(&a, &b, dialect)))?;
    for operand in texts {
        let is_column = operand.literal.is_none();
        common = match operand.number_in_text(dialect) {
            _ if !common.is_numeric() || is_column && operand.data_type == UNTYPED => common,
            Some(number) => wider(&common, &number, purpose, dialect).unwrap_or(common),
            // A column of digits in a text file is read as integers, though it may be text in the warehouse.
            None if !is_column && common == DataType::Int64 && !operand.can_be(&DataType::Float64, dialect) => {
                return Ok(DataType::Utf8View);
            }
            None if purpose == Purpose::Comparison && common.is_floating() => DataType::Float64,
            None if purpose == Purpose::Comparison && !dialect.is_spark() => numeric_of_postgres(NUMERIC_SCALE),
            None if dialect.is_spark() => {
                if common.is_integer() {
                    DataType::Int64
                } else {
                    DataType::Float64
                }
            }
            None => return Err(mismatch(&common, &operand.data_type, dialect)),
        };
    }
    Ok(common)
}

fn mismatch(a: &DataType, b: &DataType, dialect: Dialect) -> Error {
    differs(dialect, format!("mixing {} with {}", describe(a), describe(b)))
        .hint("cast one of them, or give the source's column the `data_type` that it has in the warehouse")
}

fn wider(a: &DataType, b: &DataType, purpose: Purpose, dialect: Dialect) -> Option<DataType> {
    use DataType::{Boolean, Date32, Float32, Float64, Timestamp};
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Date32, Timestamp(..)) | (Timestamp(_, None), Timestamp(..)) => b.clone(),
        (Timestamp(..), Date32 | Timestamp(..)) => a.clone(),
        (Boolean, number) | (number, Boolean) if number.is_integer() => match dialect {
            Dialect::Snowflake | Dialect::Redshift if purpose == Purpose::Comparison => Boolean,
            Dialect::Duckdb => number.clone(),
            _ => return None,
        },
        _ if a.is_nested() && b.is_nested() => datafusion::logical_expr::binary::comparison_coercion(a, b)?,
        _ if !a.is_numeric() || !b.is_numeric() => return None,
        (Float64, _) | (_, Float64) => Float64,
        (Float32, _) | (_, Float32) => match dialect {
            Dialect::Common => return None,
            Dialect::Duckdb => Float32,
            Dialect::Postgres | Dialect::Redshift if purpose == Purpose::Choice => Float32,
            _ => Float64,
        },
        _ if a.is_integer() && b.is_integer() => if digits(a) > digits(b) { a } else { b }.clone(),
        _ => {
            let (p1, s1) = digits(a);
            let (p2, s2) = digits(b);
            let scale = s1.max(s2);
            let precision = (p1 - s1).max(p2 - s2) + scale;
            let scale_varies = dialect == Dialect::Postgres && s1 != s2 && purpose == Purpose::Choice;
            match purpose {
                _ if scale_varies || is_numeric_of_postgres(a) || is_numeric_of_postgres(b) => {
                    numeric_of_postgres(scale)
                }
                Purpose::Comparison if precision > 38 => numeric_of_postgres(scale),
                // Spark gives up decimal places to keep the whole digits.
                Purpose::Choice if precision > 38 && dialect.is_spark() => {
                    DataType::Decimal128(38, (scale + 38 - precision) as i8)
                }
                _ => DataType::Decimal128(precision.min(38) as u8, scale as i8),
            }
        }
    })
}

/// A column's type as the warehouse's catalog names it.
pub fn warehouse_name(data_type: &DataType, dialect: Dialect) -> String {
    use Dialect::{Bigquery, Duckdb, Postgres, Redshift, Snowflake};
    let name = match (data_type, dialect) {
        (found, Snowflake) if *found == JSON || found.is_nested() => "VARIANT",
        (found, _) if *found == JSON => "json",
        (found, Postgres | Redshift) if is_text(found) => "text",
        (found, Snowflake | Duckdb) if is_text(found) => "VARCHAR",
        (found, Snowflake) if found.is_integer() => "NUMBER(38,0)",
        (found, Bigquery) if found.is_integer() => "INT64",
        (DataType::Int32, _) => "integer",
        (found, Bigquery) if found.is_floating() => "FLOAT64",
        (found, Bigquery) if found.is_decimal() => "NUMERIC",
        (DataType::Float64, Postgres | Redshift) => "double precision",
        (DataType::Timestamp(_, None), Postgres | Redshift) => "timestamp without time zone",
        (DataType::Timestamp(_, None), Bigquery) => "DATETIME",
        (DataType::Timestamp(_, Some(_)), Snowflake) => "TIMESTAMP_TZ",
        (DataType::Timestamp(_, None), _) if dialect == Snowflake || dialect.is_spark() => "timestamp_ntz",
        (found, _) if *found == timestamp(dialect) => "timestamp",
        (found, _) => &describe(found),
    };
    if matches!(dialect, Snowflake | Bigquery | Duckdb) { name.to_uppercase() } else { name.to_owned() }
}
