//! What a column of text could be read as without losing anything, gathered a part at a time.

use arrow::datatypes::DataType;
use indexmap::IndexMap;

use crate::model::normal_name;
use crate::values::numbers::{Number, non_finite};
use crate::values::postgres;
use crate::values::seen::Seen;
use crate::values::text_format::{TextFormat, json_cell, json_items, json_members};
use crate::values::times::{DateOrder, Moment};
use crate::values::types::{MAX_DIGITS, MAX_NESTING, decimal, instant, list_of, struct_of, widen};

/// Objects with more distinct keys than this, over all their levels, use their keys as data and stay JSON text.
pub const MAX_FIELDS: usize = 1000;
/// Decimals of up to this many digits are stored as 64-bit integers.
const SHORT_DIGITS: u32 = 18;

/// The readings that every value so far allows.
#[derive(Clone, Debug, Default)]
pub enum TypeInference {
    /// Nothing but NULLs and blanks.
    #[default]
    Blank,
    Scalar {
        /// Whether some value says true, and whether some says false. A whole word leaves no doubt, and counts for both.
        boolean: Option<[bool; 2]>,
        number: Option<Numbers>,
        time: Option<Times>,
    },
    List(Box<TypeInference>),
    /// By normal name: the name as first written, and its values.
    Struct(IndexMap<String, (String, TypeInference)>),
    Text,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Numbers {
    whole: u32,
    scale: u32,
    finite: bool,
    non_finite: bool,
    /// Some value looks as if it was printed from a float.
    floating: bool,
    beyond_bigint: bool,
    beyond_double: bool,
    /// Some value is a code with a point in it, such as the version `3.10`, so none is a number.
    has_code: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    has_time: bool,
    /// Some value is not infinite.
    has_finite: bool,
    not_day_first: bool,
    not_month_first: bool,
    /// Some value is a different date in each order.
    two_readings: bool,
}

impl Numbers {
    /// A value that `is_spelt` means just the characters that it has.
    #[inline]
    fn and(mut self, text: &[u8], text_format: &TextFormat, is_spelt: bool) -> Option<Self> {
        let Some(number) = Number::parse(text, text_format) else {
            return non_finite(text).map(|_| Self { non_finite: true, floating: true, ..self });
        };
        // `12E3` is more likely a code than a number: programs write `1.2e4` or `1e+21`.
        if number.scientific && !text[1..].iter().any(|byte| b".,+-".contains(byte)) {
            return None;
        }
        let (whole, scale) = number.size();
        self.whole = self.whole.max(whole);
        self.scale = self.scale.max(scale);
        self.finite = true;
        self.has_code |= is_spelt && (scale > 0 || number.scientific);
        if whole + scale >= 15 || number.scientific {
            self.floating |= number.scientific || (scale > 6 && number.significant_digits() >= 15);
            self.floating = self.floating || (scale > 0 && number.is_long_print_of_double());
            self.beyond_bigint |= whole > 18 && number.integer::<i64>().is_none();
            self.beyond_double = self.beyond_double || number.double().is_none();
        }
        Some(self)
    }

    fn merge(self, other: Self) -> Self {
        Self {
            whole: self.whole.max(other.whole),
            scale: self.scale.max(other.scale),
            finite: self.finite || other.finite,
            non_finite: self.non_finite || other.non_finite,
            floating: self.floating || other.floating,
            beyond_bigint: self.beyond_bigint || other.beyond_bigint,
            beyond_double: self.beyond_double || other.beyond_double,
            has_code: self.has_code || other.has_code,
        }
    }

    fn data_type(self) -> Option<DataType> {
        if self.has_code {
            return None;
        }
        let double = (self.finite && !self.beyond_double).then_some(DataType::Float64);
        if self.non_finite || (self.floating && double.is_some()) {
            return double;
        }
        if self.scale == 0 && !self.beyond_bigint {
            return Some(DataType::Int64);
        }
        // Room for values to grow spares the table a rewrite, and room for the scale to grow spares it a refusal.
        let roomy = (self.whole + self.scale + 4).clamp(SHORT_DIGITS, MAX_DIGITS.into());
        decimal(roomy.saturating_sub(self.scale).max(self.whole), self.scale).or(double)
    }

    fn widened(self, known: &DataType) -> Option<DataType> {
        if self.has_code && known.is_integer() {
            return Some(DataType::Utf8View);
        }
        let exact = widen(known, &decimal(self.whole, self.scale)?)?;
        let stays_integer = known.is_integer() && self.scale == 0 && !self.beyond_bigint;
        Some(if stays_integer && exact != *known { DataType::Int64 } else { exact })
    }
}

impl Times {
    #[inline]
    fn and(self, text: &[u8], text_format: &TextFormat, top_level: bool) -> Option<Self> {
        // Bare digits are a number, unless a layout says that dates look so. Any number would pass for `%s`.
        let mut layouts = text_format.date_format.iter().chain(&text_format.timestamp_format);
        if text.iter().all(u8::is_ascii_digit) && !layouts.any(|layout| !layout.contains(['s', '-', '/', '.'])) {
            return None;
        }
        if let Some(moment) = Moment::parse(text, text_format) {
            return Some(Self { has_time: self.has_time || moment.has_time, has_finite: true, ..self });
        }
        if postgres::infinity(text).is_some() {
            return Some(self);
        }
        // A layout that the user gave is never overruled by another order.
        if !top_level || text_format.date_format.is_some() {
            return None;
        }
        let [day_first, month_first] = in_both_orders(text);
        Some(self.merge(Self {
            has_time: day_first.or(month_first)?.has_time,
            has_finite: true,
            not_day_first: day_first.is_none(),
            not_month_first: month_first.is_none(),
            two_readings: day_first != month_first,
        }))
    }

    fn merge(self, other: Self) -> Self {
        Self {
            has_time: self.has_time || other.has_time,
            has_finite: self.has_finite || other.has_finite,
            not_day_first: self.not_day_first || other.not_day_first,
            not_month_first: self.not_month_first || other.not_month_first,
            two_readings: self.two_readings || other.two_readings,
        }
    }
}

/// Reads text such as `03/04/2026` with the day first, and with the month first.
pub fn in_both_orders(text: &[u8]) -> [Option<Moment>; 2] {
    [DateOrder::DayFirst, DateOrder::MonthFirst]
        .map(|order| Moment::parse(text, &TextFormat { date_order: Some(order), ..TextFormat::default() }))
}

impl TypeInference {
    /// With `json`, cells that hold JSON objects or arrays count as structs or lists.
    pub fn of<'a>(cells: impl Iterator<Item = Option<&'a [u8]>>, json: bool, text_format: &TextFormat) -> Self {
        let mut inference = Self::Blank;
        for cell in cells.flatten() {
            inference.observe(cell, json, 0, text_format);
            if matches!(inference, Self::Text) {
                break;
            }
        }
        inference
    }

    /// Says whether it has met a new key.
    fn observe(&mut self, text: &[u8], json: bool, depth: usize, text_format: &TextFormat) -> bool {
        let text = text.trim_ascii();
        let Some(first) = text.first() else { return false };
        if let Self::Blank = self {
            *self = match (json && depth < MAX_NESTING, first) {
                (true, b'[') => Self::List(Box::default()),
                (true, b'{') => Self::Struct(IndexMap::new()),
                _ => Self::Scalar {
                    boolean: Some([false; 2]),
                    number: Some(Numbers::default()),
                    time: Some(Times::default()),
                },
            };
        }
        let inner = |inference: &mut Self, value: &serde_json::value::RawValue| {
            let is_json = !value.get().starts_with('"');
            json_cell(value).is_some_and(|cell| inference.observe(cell.as_bytes(), is_json, depth + 1, text_format))
        };
        let mut has_grown = false;
        let holds = match self {
            Self::Scalar { boolean, number, time } => {
                // A capital `T` or `F` is as likely a code as a truth value, and so is `f` without `t`.
                let is = |word: &[u8]| text.eq_ignore_ascii_case(word);
                *boolean = boolean.and_then(|[has_true, has_false]| match text {
                    b"t" => Some([true, has_false]),
                    b"f" => Some([has_true, true]),
                    _ => (is(b"true") || is(b"false")).then_some([true; 2]),
                });
                *number = number.and_then(|numbers| numbers.and(text, text_format, depth > 0 && !json));
                *time = time.and_then(|times| times.and(text, text_format, depth == 0));
                boolean.is_some() || number.is_some() || time.is_some()
            }
            Self::List(item) if let Some(items) = json_items(text) => {
                items.into_iter().for_each(|value| has_grown |= inner(item, value));
                true
            }
            Self::Struct(fields) if let Some(members) = json_members(text) => {
                let known = fields.len();
                let usable = members.into_iter().all(|(name, value)| {
                    let (seen, inference) =
                        fields.entry(normal_name(&name)).or_insert_with(|| (name.clone(), Self::Blank));
                    has_grown |= inner(inference, value);
                    *seen == name && !name.trim().is_empty()
                });
                has_grown |= fields.len() > known;
                usable
            }
            _ => false,
        };
        if !holds || has_grown && self.leaves() > MAX_FIELDS {
            *self = Self::Text;
        }
        has_grown
    }

    /// How many Parquet columns its type would take.
    fn leaves(&self) -> usize {
        match self {
            Self::List(item) => item.leaves(),
            Self::Struct(fields) => fields.values().map(|(_, inference)| inference.leaves()).sum::<usize>().max(1),
            _ => 1,
        }
    }

    pub fn merge(self, other: &Self) -> Self {
        match (self, other) {
            (this, Self::Blank) => this,
            (Self::Blank, other) => other.clone(),
            (Self::Scalar { boolean, number, time }, Self::Scalar { boolean: b, number: n, time: t }) => Self::Scalar {
                boolean: boolean.zip(*b).map(|(a, b)| [a[0] || b[0], a[1] || b[1]]),
                number: number.zip(*n).map(|(a, b)| a.merge(b)),
                time: time.zip(*t).map(|(a, b)| a.merge(b)),
            },
            (Self::List(item), Self::List(other)) => Self::List(Box::new(item.merge(other))),
            (Self::Struct(mut fields), Self::Struct(others)) => {
                for (key, (name, other)) in others {
                    let (_, inference) = fields.entry(key.clone()).or_insert_with(|| (name.clone(), Self::Blank));
                    *inference = std::mem::take(inference).merge(other);
                }
                Some(Self::Struct(fields)).filter(|merged| merged.leaves() <= MAX_FIELDS).unwrap_or(Self::Text)
            }
            _ => Self::Text,
        }
    }

    /// For keys, and for JSON strings: `3.1` and `3.10` differ, so a fraction makes them all text.
    pub fn into_spelt(mut self) -> Self {
        if let Self::Scalar { number: Some(numbers), .. } = &mut self {
            numbers.has_code |= numbers.scale > 0;
        }
        self
    }

    /// Whether these are numbers that a double holds, and that look as if they were printed from one.
    pub fn is_floating(&self) -> bool {
        matches!(self, Self::Scalar { number: Some(Numbers { floating: true, beyond_double: false, .. }), .. })
    }

    pub fn seen(&self) -> Seen {
        match self {
            Self::Blank => Seen::Nothing,
            Self::List(item) => Seen::Items(item.seen().into()),
            Self::Struct(fields) => {
                Seen::Fields(fields.iter().map(|(key, (_, inference))| (key.clone(), inference.seen())).collect())
            }
            _ => Seen::Values,
        }
    }

    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Blank)
    }

    /// The type of a new column. Every value fits it, given a settled order of day and month.
    pub fn data_type(&self) -> DataType {
        match self {
            Self::Scalar { boolean: Some([true, true]), .. } => DataType::Boolean,
            Self::Scalar { time: Some(times), .. } if !(times.not_day_first && times.not_month_first) => {
                if times.has_time || !times.has_finite { instant() } else { DataType::Date32 }
            }
            Self::Scalar { number: Some(numbers), .. } => numbers.data_type().unwrap_or(DataType::Utf8View),
            Self::List(item) => list_of(item.data_type()),
            Self::Struct(fields) if !fields.is_empty() => {
                struct_of(fields.values().map(|(name, inference)| (name.as_str(), inference.data_type())))
            }
            _ => DataType::Utf8View,
        }
    }

    /// `known`, widened as far as these values need and lossless widening allows. They may still not fit it.
    pub fn widened(&self, known: &DataType) -> DataType {
        match (self, known) {
            (Self::Scalar { time: Some(Times { has_time: true, .. }), .. }, DataType::Date32) => instant(),
            (Self::Scalar { number: Some(numbers), .. }, _) if let Some(wider) = numbers.widened(known) => wider,
            (Self::List(item), DataType::List(field)) => list_of(item.widened_member(field.data_type())),
            (Self::Struct(found), DataType::Struct(fields)) => {
                let mut added: IndexMap<_, _> = found.iter().collect();
                let mut all = Vec::new();
                for field in fields {
                    let found = added.shift_remove(&normal_name(field.name()));
                    let known = field.data_type();
                    all.push((
                        field.name().as_str(),
                        found.map_or(known.clone(), |(_, found)| found.widened_member(known)),
                    ));
                }
                let added = added.into_values().filter(|(_, inference)| !inference.is_blank());
                struct_of(all.into_iter().chain(added.map(|(name, inference)| (name.as_str(), inference.data_type()))))
            }
            _ => known.clone(),
        }
    }

    /// A member of a nested value cannot be given a `data_type` of its own, so it gives way more readily than a column.
    fn widened_member(&self, known: &DataType) -> DataType {
        let is_number = matches!(self, Self::Blank | Self::Scalar { number: Some(_), .. });
        match known {
            _ if known.is_integer() && !is_number => DataType::Utf8View,
            _ => self.widened(known),
        }
    }

    /// The order of day and month, if some value allows only one.
    pub fn date_order(&self) -> Option<DateOrder> {
        match self {
            Self::Scalar { time: Some(times), .. } if times.not_month_first => Some(DateOrder::DayFirst),
            Self::Scalar { time: Some(times), .. } if times.not_day_first => Some(DateOrder::MonthFirst),
            _ => None,
        }
    }

    /// Whether these are dates that read the same in either order.
    pub fn suits_any_date_order(&self) -> bool {
        matches!(self, Self::Scalar { time: Some(Times { two_readings: false, .. }), .. })
    }
}
