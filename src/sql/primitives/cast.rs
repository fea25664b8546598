//! Casts, as each warehouse makes them.

use std::sync::{Arc, LazyLock};

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, LargeStringArray, StringViewArray, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Float64Type};
use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive};
use regex::Regex;

use super::numbers::{Decimals, decimal_array, decimals_as_floats, float_digits, float_text, too_many_digits};
use super::{Arguments, Outcome, failed, json, layouts, times};
use crate::model::time::{self, SECOND};
use crate::model::{Dialect, Error, Result};
use crate::sql::dialect::types::{JSON, describe, digits, is_numeric_of_postgres};
use crate::sql::dialect::{differs, unsure};
use crate::values::types::is_text;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub data_type: DataType,
    /// The `n` of `varchar(n)`.
    pub length: Option<usize>,
    /// The JSON is Postgres' `jsonb`, which has one spelling.
    pub is_jsonb: bool,
    pub is_uuid: bool,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    Cast,
    /// A value that the warehouse cannot convert becomes NULL.
    Try,
    /// The SQL did not ask for it, so nothing is rounded.
    Implicit,
}

impl Target {
    pub fn new(data_type: DataType, mode: Mode) -> Self {
        Self { data_type, length: None, is_jsonb: false, is_uuid: false, mode }
    }
}

/// Why a text is not read as a value.
pub enum Unread {
    /// The warehouse would not read it either.
    Invalid,
    /// The warehouse may.
    Unsure,
}

/// Arrow's cast, which fails where a value does not fit.
pub fn exactly(array: &ArrayRef, to: &DataType) -> Outcome {
    if array.data_type().is_decimal() && to.is_floating() {
        return exactly(&decimals_as_floats(array)?, to);
    }
    cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() }).map_err(failed)
}

pub fn implicitly(array: &ArrayRef, to: &DataType, dialect: Dialect) -> Outcome {
    cast(array, &Target::new(to.clone(), Mode::Implicit), dialect)
}

pub fn cast(array: &ArrayRef, target: &Target, dialect: Dialect) -> Outcome {
    let to = &target.data_type;
    if array.data_type().is_null() {
        return Ok(new_null_array(to, array.len()));
    }
    if array.data_type() == to && target.length.is_none() && !target.is_jsonb && !target.is_uuid {
        return Ok(array.clone());
    }
    let input = Arguments { dialect, arrays: vec![array.clone()], constants: Vec::new(), rows: array.len() };
    let cast = Cast { input, target, dialect };
    match array.data_type() {
        _ if *to == JSON => cast.to_json(),
        _ if target.is_uuid => {
            let read =
                |text: &str| uuid::Uuid::parse_str(text).map(|uuid| uuid.to_string()).map_err(|_| Unread::Unsure);
            Ok(Arc::new(cast.read::<_, StringViewArray>(read)?))
        }
        _ if is_text(to) => cast.limited(cast.to_text()?),
        from if *from == JSON => self::cast(&json::unquoted(&cast.input)?, target, dialect),
        from if is_text(from) => cast.parsed(),
        from if from.is_numeric() && to.is_numeric() => cast.or_null(|cast| cast.between_numbers()),
        _ => cast.between_others(),
    }
}

struct Cast<'a> {
    input: Arguments,
    target: &'a Target,
    dialect: Dialect,
}

impl Cast<'_> {
    fn array(&self) -> &ArrayRef {
        &self.input.arrays[0]
    }

    fn refusal(&self) -> Error {
        let [from, to] = [self.array().data_type(), &self.target.data_type].map(describe);
        differs(self.dialect, format!("a cast from {from} to {to}"))
    }

    /// Under `try_cast`, converts one row at a time once any has failed.
    fn or_null(&self, convert: fn(&Cast) -> Outcome) -> Outcome {
        let whole = convert(self);
        if whole.is_ok() || self.target.mode != Mode::Try || self.dialect == Dialect::Common || self.input.rows == 0 {
            return whole;
        }
        let one = |row| {
            let input =
                Arguments { arrays: vec![self.array().slice(row, 1)], constants: Vec::new(), rows: 1, ..self.input };
            convert(&Cast { input, ..*self }).unwrap_or_else(|_| new_null_array(&self.target.data_type, 1))
        };
        let rows: Vec<_> = (0..self.input.rows).map(one).collect();
        Ok(arrow::compute::concat(&rows.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    }

    fn to_text(&self) -> Outcome {
        let array = self.array();
        let dialect = self.dialect;
        match array.data_type() {
            from if *from == JSON => json::as_text(&self.input),
            from if is_text(from) || from.is_integer() || matches!(from, DataType::Boolean | DataType::Date32) => {
                exactly(array, &DataType::Utf8View)
            }
            DataType::Decimal128(_, 0) => exactly(array, &DataType::Utf8View),
            _ if dialect == Dialect::Common => Err(self.refusal()),
            DataType::Decimal128(..) if dialect == Dialect::Bigquery => {
                let decimals = Decimals::new(array)?;
                self.input.each_text(|row| Ok(Some(decimals.value(row).normalized().to_plain_string())))
            }
            DataType::Decimal128(..) => exactly(array, &DataType::Utf8View),
            DataType::Decimal256(..) => Err(unsure(dialect, "the text of a `numeric` whose scale is not fixed")
                .hint("round it first, or cast it to a type such as `numeric(18,2)`")),
            DataType::Float32 | DataType::Float64 => {
                let floats = exactly(array, &DataType::Float64)?;
                self.input.each_text(|row| {
                    let value = floats.as_primitive::<Float64Type>().value(row);
                    let text = float_text(value, *array.data_type() == DataType::Float32, dialect);
                    text.map(Some).ok_or_else(|| {
                        let error = unsure(dialect, format!("the text of the float {value}"));
                        error.quoting(&value.to_string()).hint("cast it to a decimal type first")
                    })
                })
            }
            DataType::Timestamp(_, Some(_)) if dialect == Dialect::Snowflake => {
                Err(unsure(dialect, "the text of a timestamp with a time zone")
                    .hint("cast it to `timestamp_ntz`, or give the source's column that `data_type`"))
            }
            DataType::Timestamp(_, zone) => {
                let times = self.input.integers(0)?;
                let suffix = if zone.is_some() && !dialect.is_spark() { "+00" } else { "" };
                self.input.each_text(|row| Ok(Some(timestamp_text(times.value(row), dialect) + suffix)))
            }
            _ => Err(self.refusal()),
        }
    }

    fn limited(&self, texts: ArrayRef) -> Outcome {
        let Some(length) = self.target.length else { return Ok(texts) };
        self.input.each_text(|row| {
            let text = texts.as_string_view().value(row);
            let end = text.char_indices().nth(length).map_or(text.len(), |(end, _)| end);
            match self.dialect {
                _ if text.len() <= length => Ok(Some(text)),
                Dialect::Postgres => Ok(Some(&text[..end])),
                Dialect::Redshift if text.is_ascii() => Ok(Some(&text[..end])),
                Dialect::Snowflake if end == text.len() => Ok(Some(text)),
                Dialect::Snowflake => Err(failed(format!("`{text}` is longer than {length} characters"))),
                _ => Err(unsure(self.dialect, format!("a cast of longer text to `varchar({length})`"))),
            }
        })
    }

    fn to_json(&self) -> Outcome {
        let from = self.array().data_type();
        // Fields of a struct are read from it as from JSON.
        if from.is_nested() {
            return Ok(self.array().clone());
        }
        if !is_text(from) {
            return Err(self.refusal());
        }
        let texts = self.input.text(0)?;
        let values: LargeStringArray = self.input.each(|row| {
            let text = texts.value(row);
            let parsed = json::parse(text, self.target.is_jsonb, self.dialect);
            parsed.map(Some).or_else(|unread| self.unread(text, unread))
        })?;
        Ok(Arc::new(values))
    }

    fn unread<T>(&self, text: &str, unread: Unread) -> Result<Option<T>> {
        let to = describe(&self.target.data_type);
        match unread {
            // Writers that quote every field write NULL as `""`, which shows in a column that has no type yet.
            _ if text.is_empty()
                && *self.array().data_type() == DataType::Utf8
                && self.target.mode == Mode::Implicit =>
            {
                Ok(None)
            }
            Unread::Invalid if self.target.mode == Mode::Try => Ok(None),
            Unread::Invalid => Err(failed(format!("`{text}` cannot be cast to {to}")).quoting(text)),
            Unread::Unsure => Err(unsure(self.dialect, format!("a cast of `{text}` to {to}")).quoting(text)),
        }
    }

    fn read<T, A: FromIterator<Option<T>>>(&self, read: impl Fn(&str) -> Result<T, Unread>) -> Result<A> {
        let texts: StringViewArray = self.input.text(0)?;
        self.input.each(|row| {
            let text = texts.value(row);
            read(text.trim_ascii()).map(Some).or_else(|unread| self.unread(text, unread))
        })
    }

    fn parsed(&self) -> Outcome {
        let to = &self.target.data_type;
        let dialect = self.dialect;
        match to {
            DataType::Boolean => Ok(Arc::new(self.read::<_, BooleanArray>(|text| boolean(text, dialect))?)),
            DataType::Float32 | DataType::Float64 => {
                let floats = self.read::<_, Float64Array>(|text| match text.to_lowercase().as_str() {
                    "nan" | "inf" | "-inf" | "infinity" | "-infinity" => text.parse().map_err(|_| Unread::Unsure),
                    _ => plain_number(text)?.parse().ok().filter(|value: &f64| value.is_finite()).ok_or(Unread::Unsure),
                })?;
                exactly(&(Arc::new(floats) as ArrayRef), to)
            }
            _ if to.is_integer() => {
                let rounds =
                    matches!(dialect, Dialect::Snowflake | Dialect::Duckdb) && self.target.mode != Mode::Implicit;
                let limit = 1i128 << (8 * to.primitive_width().unwrap_or(8) - 1);
                let integers = self.read::<_, Int64Array>(|text| {
                    let integer = match text.parse::<i64>() {
                        Ok(integer) => Some(integer),
                        Err(_) if rounds => decimal(text)?.with_scale_round(0, RoundingMode::HalfUp).to_i64(),
                        Err(_) => plain_number(text).map(|_| None)?,
                    };
                    // Snowflake's integers have 38 digits.
                    let is_sure = !matches!(dialect, Dialect::Snowflake | Dialect::Redshift | Dialect::Common);
                    let fitting = integer.filter(|integer| (-limit..limit).contains(&(*integer).into()));
                    fitting.ok_or(if is_sure { Unread::Invalid } else { Unread::Unsure })
                })?;
                exactly(&(Arc::new(integers) as ArrayRef), to)
            }
            _ if to.is_decimal() => {
                let (precision, scale) = digits(to);
                let rounds = self.target.mode != Mode::Implicit && !is_numeric_of_postgres(to);
                let values = self.read(|text| {
                    let value = decimal(text)?;
                    let rounded = value.with_scale_round(scale.into(), RoundingMode::HalfUp);
                    let fits = rounded.digits() <= precision as u64 && (rounds || rounded == value);
                    fits.then_some(rounded).ok_or(if rounds { Unread::Invalid } else { Unread::Unsure })
                })?;
                decimal_array(values, to)
            }
            DataType::Date32 | DataType::Timestamp(..) => {
                times::typed(self.read(|text| layouts::read_time(text, to, dialect))?, to)
            }
            DataType::Interval(_) => exactly(&exactly(self.array(), &DataType::Utf8)?, to),
            _ => Err(self.refusal()),
        }
    }

    fn between_numbers(&self) -> Outcome {
        let array = self.array();
        let from = array.data_type();
        let to = &self.target.data_type;
        let dialect = self.dialect;
        if is_numeric_of_postgres(to) && !from.is_floating() && self.target.mode != Mode::Implicit {
            return if from.is_integer() { exactly(array, &DataType::Decimal128(20, 0)) } else { Ok(array.clone()) };
        }
        let scale = digits(to).1;
        if to.is_floating() || !from.is_floating() && digits(from).1 <= scale {
            return exactly(array, to);
        }
        if dialect == Dialect::Common && (from.is_floating() || to.is_integer()) {
            return Err(self.refusal());
        }
        let mode = match dialect {
            Dialect::Spark | Dialect::Databricks if to.is_integer() => RoundingMode::Down,
            Dialect::Postgres | Dialect::Redshift | Dialect::Duckdb if to.is_integer() && from.is_floating() => {
                RoundingMode::HalfEven
            }
            _ => RoundingMode::HalfUp,
        };
        let floats = from.is_floating().then(|| exactly(array, &DataType::Float64)).transpose()?;
        let decimals = floats.is_none().then(|| Decimals::new(array)).transpose()?;
        let value = |row| match floats.as_ref().map(|floats| floats.as_primitive::<Float64Type>().value(row)) {
            Some(float) if to.is_integer() => BigDecimal::try_from(float).ok(),
            Some(float) => float_digits(float, *from == DataType::Float32, scale, dialect),
            None => decimals.as_ref().map(|decimals| decimals.value(row)),
        };
        let values = self.input.each(|row| {
            let value = value(row).ok_or_else(|| failed(format!("NaN and infinity are no {}", describe(to))))?;
            let rounded = value.with_scale_round(scale.into(), mode);
            if self.target.mode == Mode::Implicit && rounded != value && !from.is_floating() {
                return Err(too_many_digits(&value));
            }
            Ok(Some(rounded))
        })?;
        if to.is_integer() {
            exactly(&decimal_array(values, &DataType::Decimal128(38, 0))?, to)
        } else {
            decimal_array(values, to)
        }
    }

    fn between_others(&self) -> Outcome {
        let array = self.array();
        let to = &self.target.data_type;
        match (array.data_type(), to) {
            (DataType::Boolean, _) if to.is_integer() => exactly(array, to),
            (from, DataType::Boolean) if from.is_integer() || matches!(from, DataType::Decimal128(_, 0)) => {
                exactly(&exactly(array, &DataType::Int64)?, to)
            }
            (DataType::Date32 | DataType::Timestamp(..), DataType::Date32 | DataType::Timestamp(..)) => {
                times::convert(array, to)
            }
            (DataType::Timestamp(_, Some(_)), DataType::Int64) if self.dialect.is_spark() => {
                let times = self.input.integers(0)?;
                self.input.each_integer(|row| Ok(times.value(row).div_euclid(SECOND)))
            }
            (from, DataType::Timestamp(_, Some(_))) if from.is_integer() && self.dialect.is_spark() => {
                let seconds = self.input.integers(0)?;
                times::typed(
                    self.input.each(|row| times::in_range(seconds.value(row).checked_mul(SECOND)).map(Some))?,
                    to,
                )
            }
            (from, _) if from.is_nested() && self.target.mode == Mode::Implicit => exactly(array, to),
            _ => Err(self.refusal()),
        }
    }
}

fn timestamp_text(micros: i64, dialect: Dialect) -> String {
    let fraction = micros.rem_euclid(SECOND);
    let seconds = time::text(micros - fraction);
    match dialect {
        Dialect::Snowflake => format!("{seconds}.{:03}", fraction / 1000),
        Dialect::Bigquery if fraction % 1000 != 0 => format!("{seconds}.{fraction:06}"),
        Dialect::Bigquery if fraction != 0 => format!("{seconds}.{:03}", fraction / 1000),
        _ => time::text(micros),
    }
}

/// The text, if it is digits with a point and an exponent at most.
fn plain_number(text: &str) -> Result<&str, Unread> {
    static PLAIN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?$").expect("the pattern is valid")
    });
    // Hexadecimal, digits in groups, and a type's letter at the end are numbers to some.
    static EXOTIC: LazyLock<Regex> = LazyLock::new(|| {
        let pattern =
            r"(?i)^[-+]?(0[xbo][0-9a-f_.p+-]+|[0-9_.]*[0-9.][0-9_.]*(e[-+]?[0-9_]*)?[df]?|inf(inity)?|nan|\.?)$";
        Regex::new(pattern).expect("the pattern is valid")
    });
    match text {
        _ if PLAIN.is_match(text) => Ok(text),
        _ if !text.is_empty() && text.matches('.').count() < 2 && EXOTIC.is_match(text) => Err(Unread::Unsure),
        _ => Err(Unread::Invalid),
    }
}

fn decimal(text: &str) -> Result<BigDecimal, Unread> {
    plain_number(text)?.parse().map_err(|_| Unread::Unsure)
}

fn boolean(text: &str, dialect: Dialect) -> Result<bool, Unread> {
    let words: &[[&str; 2]] = &[["false", "true"], ["f", "t"], ["n", "y"], ["no", "yes"], ["0", "1"], ["off", "on"]];
    let known = match dialect {
        Dialect::Bigquery | Dialect::Common => 1,
        Dialect::Snowflake | Dialect::Postgres => words.len(),
        _ => words.len() - 1,
    };
    let found = words[..known].iter().find_map(|pair| pair.iter().position(|word| word.eq_ignore_ascii_case(text)));
    found.map(|position| position == 1).ok_or(if dialect == Dialect::Common { Unread::Unsure } else { Unread::Invalid })
}
