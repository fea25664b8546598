//! Which arguments a definition's parameter takes, and what it converts them to.

use arrow::datatypes::{DataType, IntervalUnit};
use datafusion::sql::sqlparser::ast::Expr;

use super::types::{JSON, Operand, UNTYPED, timestamp, zoneless};
use super::{date_parts, literal_text};
use crate::model::Dialect;
use crate::values::types::{instant, is_text};

#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Any,
    /// Converted to one type with the other arguments of this kind.
    Same,
    /// Any type whose order is the warehouse's.
    Ordered,
    Null,
    Text,
    Binary,
    /// An integer, a decimal or a float, as it is.
    Number,
    /// An integer or a decimal, as it is.
    Exact,
    Decimal,
    /// Exactly a 64-bit integer.
    Bigint,
    /// Exactly a 32-bit float.
    Real,
    /// Converted to a 64-bit integer.
    Int,
    /// Converted to a 64-bit float.
    Float,
    /// The same, but no decimal in Postgres.
    Double,
    Date,
    /// With a zone or without.
    Timestamp,
    Zoned,
    Zoneless,
    Interval,
    /// A timestamp or an interval.
    Span,
    List,
    /// A list of text.
    Texts,
    Struct,
    Map,
    Json,
    /// JSON, or text that gives NULL where it is none.
    Document,
    /// The rest take only literals: a string, an integer, a JSON path, and an interval of whole days or months.
    Constant,
    Digits,
    Path,
    Days,
    /// Any part of a date, a unit of a day or more, and a shorter unit.
    Part,
    Calendar,
    Clock,
    /// One of these literals or parts, written as `'year|month'`.
    #[serde(skip)]
    OneOf(Vec<String>),
}

/// How an argument fits a parameter. Of the definitions that fit, the one with the fewest conversions is chosen.
pub struct Fit {
    pub to: DataType,
    pub conversions: usize,
    /// The literal that takes the parameter's place in the body.
    pub literal: Option<Expr>,
}

impl Kind {
    pub fn parse(written: &str) -> Option<Self> {
        match written.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')) {
            Some(words) => Some(Self::OneOf(words.split('|').map(str::to_owned).collect())),
            None => serde_json::from_value(written.into()).ok(),
        }
    }

    pub fn is_part(&self) -> bool {
        matches!(self, Self::Part | Self::Calendar | Self::Clock)
    }

    /// `written` is present where the argument is a literal. `others` are all the call's arguments.
    pub fn fit(&self, argument: &Operand, written: Option<&Expr>, others: &[Operand], dialect: Dialect) -> Option<Fit> {
        let from = &argument.data_type;
        let text = written.and_then(literal_text);
        let part = text.filter(|_| is_text(from)).and_then(|word| date_parts::canonical(word, dialect));
        let is_fitting = match self {
            Self::Constant => text.is_some() && is_text(from),
            Self::Digits => text.is_some() && from.is_integer(),
            Self::Path => text.is_some_and(|path| path.starts_with('$')),
            Self::Days => is_whole_days(written),
            Self::Part => part.is_some(),
            Self::Calendar => part.is_some_and(date_parts::is_calendar_unit),
            Self::Clock => part.is_some_and(date_parts::is_clock_unit),
            Self::OneOf(words) => words.iter().any(|word| [part, text].contains(&Some(word))),
            _ => {
                let (to, conversions) = self.conversion(argument, others, dialect)?;
                let keeps_literal = conversions == 0 && matches!(self, Self::Text | Self::Int);
                return Some(Fit { to, conversions, literal: written.filter(|_| keeps_literal).cloned() });
            }
        };
        let literal = match part.filter(|_| self.is_part() || matches!(self, Self::OneOf(_))) {
            Some(part) => Some(super::string(part)),
            None => written.cloned(),
        };
        is_fitting.then(|| Fit { to: from.clone(), conversions: 0, literal })
    }

    fn conversion(&self, argument: &Operand, others: &[Operand], dialect: Dialect) -> Option<(DataType, usize)> {
        use DataType::{Date32, Float64, Int64, Timestamp, Utf8View};
        let from = &argument.data_type;
        let own = argument.type_beside(others, dialect);
        let is_plain_text = is_text(from) && *from != JSON;
        let converts_text = dialect.is_spark() || matches!(dialect, Dialect::Snowflake | Dialect::Redshift);
        let from_text = |to: DataType| {
            let converts = match from {
                DataType::Null => true,
                _ if *from == UNTYPED => argument.can_be(&to, dialect),
                _ if *from == JSON => dialect == Dialect::Snowflake,
                _ => is_plain_text && converts_text,
            };
            converts.then_some((to, 1 + usize::from(*from == Utf8View || *from == JSON)))
        };
        let as_it_is = |fits: bool| fits.then(|| (own.clone(), 0));
        let as_number = || match argument.number_in_text(dialect) {
            Some(to) => {
                (to.is_integer() || matches!(dialect, Dialect::Postgres | Dialect::Snowflake)).then_some((to, 1))
            }
            None => from_text(Int64).filter(|(_, conversions)| *conversions == 1),
        };
        let is_in_utc = matches!(from, Timestamp(_, zone) if zone.as_deref().is_none_or(|zone| zone == "UTC"));
        let as_time = |to: DataType| match from {
            _ if is_in_utc || *from == Date32 => Some((to.clone(), usize::from(*from != to))),
            _ => from_text(to),
        };
        let is_interval = matches!(from, DataType::Interval(_));
        match self {
            // A definition for a particular kind comes first.
            Self::Any => Some((own.clone(), 1)),
            Self::Same => as_it_is(true),
            Self::Ordered => as_it_is(!is_interval && *from != JSON && !from.is_nested()),
            Self::Null => as_it_is(from.is_null()),
            Self::Text if is_plain_text || from.is_null() => Some((Utf8View, 0)),
            Self::Text if *from == JSON => (dialect == Dialect::Snowflake).then_some((Utf8View, 1)),
            // Postgres gives `t` in `concat`, and `true` elsewhere.
            Self::Text if *from == DataType::Boolean && matches!(dialect, Dialect::Postgres | Dialect::Common) => None,
            Self::Text => (from.is_primitive() && !is_interval || *from == DataType::Boolean).then_some((Utf8View, 1)),
            Self::Binary => as_it_is(matches!(from, DataType::Binary | DataType::BinaryView)),
            Self::Number => as_it_is(from.is_numeric()).or_else(as_number),
            Self::Exact => as_it_is(own.is_integer() || own.is_decimal()).or_else(as_number),
            Self::Decimal => as_it_is(own.is_decimal()),
            Self::Real => as_it_is(own == DataType::Float32),
            Self::Bigint => as_it_is(own == Int64),
            Self::Int if from.is_integer() => Some((Int64, 0)),
            Self::Int if matches!(from, DataType::Decimal128(_, 0)) => Some((Int64, 1)),
            Self::Int => from_text(Int64),
            Self::Double if from.is_decimal() && matches!(dialect, Dialect::Postgres | Dialect::Common) => None,
            Self::Float | Self::Double if from.is_numeric() => Some((Float64, usize::from(!from.is_floating()))),
            Self::Float | Self::Double => from_text(Float64),
            Self::Date => as_it_is(*from == Date32).or_else(|| from_text(Date32)),
            Self::Span if is_interval => as_it_is(true),
            Self::Timestamp | Self::Span => as_it_is(is_in_utc).or_else(|| as_time(timestamp(dialect))),
            Self::Zoned => as_time(instant()),
            Self::Zoneless => as_time(zoneless()),
            Self::Interval if is_interval => as_it_is(true),
            Self::Interval => from_text(DataType::Interval(IntervalUnit::MonthDayNano)).filter(|_| *from == UNTYPED),
            Self::List => as_it_is(matches!(from, DataType::List(_))),
            Self::Texts => as_it_is(
                matches!(from, DataType::List(item) if is_text(item.data_type()) || item.data_type().is_integer()),
            ),
            Self::Struct => as_it_is(matches!(from, DataType::Struct(_))),
            Self::Map => as_it_is(matches!(from, DataType::Map(..))),
            Self::Json | Self::Document if from.is_nested() || *from == JSON => as_it_is(true),
            Self::Json => (is_plain_text || from.is_null()).then_some((JSON, 1)),
            Self::Document => (is_plain_text || from.is_null()).then_some((Utf8View, 1)),
            _ => None,
        }
    }
}

fn is_whole_days(written: Option<&Expr>) -> bool {
    let Some(interval @ Expr::Interval(_)) = written else { return false };
    let text = interval.to_string().to_lowercase();
    let is_unit = |word: &str| ["year", "mon", "week", "day"].iter().any(|unit| word.starts_with(unit));
    let mut words = text.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty()).skip(1);
    !text.contains(['.', ':']) && words.clone().next().is_some() && words.all(is_unit)
}
