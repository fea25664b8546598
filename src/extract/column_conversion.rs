//! A column as it is read, and the refusal of a value that does not fit it.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Field, Schema};
use itertools::Itertools;

use super::part::{Part, Values};
use super::text::quoted;
use super::type_inference::{TypeInference, in_both_orders};
use crate::columnar::Batches;
use crate::model::{Error, HIDDEN, Result};
use crate::values::mask::MaskKey;
use crate::values::numbers::Number;
use crate::values::text_format::{self, TextFormat};
use crate::values::times::{DateOrder, Moment};
use crate::values::types::{MAX_DIGITS, type_name};

#[derive(Clone)]
pub struct ColumnConversion {
    pub name: String,
    pub key: String,
    pub data_type: DataType,
    pub declared: bool,
    pub date_order: Option<DateOrder>,
    /// Whether its times had a zone where they came from, if that shows.
    pub has_zone: Option<bool>,
    /// Present if its values are hashed, once they have the `data_type`.
    pub mask_key: Option<Arc<MaskKey>>,
    /// No message may quote its values.
    pub hides_values: bool,
}

impl ColumnConversion {
    /// The type that it has in the table.
    pub fn stored_type(&self) -> &DataType {
        if self.mask_key.is_some() { &DataType::Utf8View } else { &self.data_type }
    }

    fn quoted(&self, value: &str) -> String {
        if self.hides_values { HIDDEN.to_owned() } else { quoted(value) }
    }

    /// Reads every value that `part` has for this column.
    pub fn check(&self, part: &Part) -> Result<()> {
        self.read(part)?.try_for_each(|batch| batch.map(drop))
    }

    fn read<'a>(&'a self, part: &'a Part) -> Result<Batches<'a>> {
        let schema = Arc::new(Schema::new([Arc::new(Field::new(&self.name, self.stored_type().clone(), true))]));
        part.read(schema, vec![self], None)
    }

    /// Whether a column that is read as text has digits that no integer prints as, such as `02134` or `+4930`.
    pub fn has_digit_code(&self, part: &Part) -> Result<bool> {
        let is_code = |text: &str| {
            let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
            let is_digits = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
            is_digits
                && Number::parse(text.as_bytes(), &TextFormat::default())
                    .and_then(|n| n.decimal(MAX_DIGITS, 0))
                    .is_none()
        };
        for batch in self.read(part)? {
            if batch?.column(0).as_string_view().iter().flatten().any(|text| is_code(text.trim())) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn outside_years(&self, place: &str) -> Error {
        Error::refused(format!("{place}: column `{}` has a time outside the years 1 to 9999", self.name))
            .hint("nothing was written; check the unit in which it was exported, or correct it at its source")
    }

    /// Refuses the first cell that would be refused even on its own. The first that fails [`Self::check`] may
    /// be harmless: `1.5` would have widened an integer column, but for the `x` below it.
    pub fn culprit(&self, part: &Part) -> Option<Error> {
        let column = part.column(&self.key).filter(|column| column.inference.is_some() && !self.declared)?;
        let Values::Staged(staged) = &column.values else { return None };
        let cells = staged.load().ok()?;
        let text_format = &part.origin.text_format;
        cells.as_string::<i32>().iter().enumerate().find_map(|(row, value)| {
            let alone = || std::iter::once(value.map(str::as_bytes));
            let inference = TypeInference::of(alone(), self.data_type.is_nested(), text_format);
            let either = inference.suits_any_date_order().then_some(DateOrder::DayFirst);
            let text_format =
                TextFormat { date_order: self.date_order.or(inference.date_order()).or(either), ..text_format.clone() };
            text_format::parse(alone(), &inference.widened(&self.data_type), &text_format).err()?;
            Some(self.refusal(value?, &part.locate(row), &text_format))
        })
    }

    /// Tells of a text column that would be numbers or dates but for a few values, such as `n/a` or `Total`.
    pub fn strays(&self, parts: &[Part]) -> Option<String> {
        const MOST_KINDS: usize = 3;
        let mut kinds = Vec::new();
        let mut first = None;
        let mut typed = 0;
        let mut others = 0;
        for part in parts {
            let column = part.column(&self.key).filter(|column| column.inference.is_some());
            let Some(Values::Staged(staged)) = column.map(|column| &column.values) else { continue };
            let cells = staged.load().ok()?;
            let text_format = TextFormat { declared: true, ..part.origin.text_format.clone() };
            let values =
                cells.as_string::<i32>().iter().enumerate().filter_map(|(row, value)| Some((row, value?.trim())));
            for (row, value) in values.filter(|(_, value)| !value.is_empty()) {
                let text = value.as_bytes();
                // Leading zeros mark a code, which is rightly text.
                let is_code = || text.iter().all(u8::is_ascii_digit) || value.starts_with('+');
                if Number::parse(text, &part.origin.text_format).is_some()
                    || Moment::parse(text, &text_format).is_some()
                {
                    typed += 1;
                } else if is_code() || kinds.len() > MOST_KINDS || others > typed + 1000 {
                    return None;
                } else {
                    others += 1;
                    first.get_or_insert_with(|| part.locate(row));
                    kinds.extend((!kinds.iter().any(|kind| kind == value)).then(|| value.to_owned()));
                }
            }
        }
        let name = &self.name;
        let kinds = kinds.iter().map(|kind| self.quoted(kind)).join(", ");
        first.filter(|_| typed > others).map(|place| {
            format!(
                "column `{name}` is text only because of {kinds} ({place}); if that is not meant, set `null_values`, \
                 give the column a `data_type` or correct the file"
            )
        })
    }

    /// Says why `value` cannot be read, and which option would let it be.
    pub fn refusal(&self, value: &str, place: &str, text_format: &TextFormat) -> Error {
        let name = &self.name;
        let shown = self.quoted(value);
        let has_two_readings = matches!(in_both_orders(value.trim().as_bytes()), [Some(a), Some(b)] if a != b);
        let (cause, fix) = if self.data_type.is_temporal() && text_format.date_order.is_none() && has_two_readings {
            let fix = r#"set `date_format` to `"%d/%m/%Y"` or `"%m/%d/%Y"` under the source's `external`"#;
            let fix = if value.contains('/') { fix.to_owned() } else { fix.replace('/', "-") };
            (format!("in column `{name}` could have its day or its month first"), fix)
        } else if self.data_type.is_temporal() && self.is_in_other_order(value, text_format) {
            let (usual, layout) = match text_format.date_order {
                Some(DateOrder::DayFirst) => ("day", "%m/%d/%Y"),
                _ => ("month", "%d/%m/%Y"),
            };
            let layout = if value.contains('/') { layout.to_owned() } else { layout.replace('/', "-") };
            let fix = format!(
                "correct it or, if the whole export has changed its order, set `date_format` to `\"{layout}\"` under the source's `external`"
            );
            (format!("does not fit column `{name}`, whose dates have the {usual} first"), fix)
        } else {
            let cause = format!("does not fit column `{name}`, which is `{}`", type_name(&self.data_type));
            (cause, self.fix_for(value.trim(), text_format))
        };
        Error::refused(format!("{place}: {shown} {cause}")).hint(format!("nothing was written; {fix}"))
    }

    fn is_in_other_order(&self, value: &str, text_format: &TextFormat) -> bool {
        let [day_first, month_first] = in_both_orders(value.trim().as_bytes());
        match text_format.date_order {
            Some(DateOrder::DayFirst) => day_first.is_none() && month_first.is_some(),
            Some(DateOrder::MonthFirst) => month_first.is_none() && day_first.is_some(),
            None => false,
        }
    }

    fn fix_for(&self, value: &str, text_format: &TextFormat) -> String {
        const USUAL_NULLS: [&str; 7] = ["null", "na", "n/a", "#n/a", "none", "nan", "-"];
        let name = &self.name;
        let is_lenient = TextFormat { declared: true, ..text_format.clone() };
        if !self.declared
            && text_format::parse([Some(value.as_bytes())].into_iter(), &self.data_type, &is_lenient).is_ok()
        {
            let kind = type_name(&self.data_type);
            return format!(
                "give `{name}` the `data_type` `{kind}` under the source's `columns`, which reads it as one"
            );
        }
        let number = |text_format: &TextFormat| {
            Number::parse(value.as_bytes(), text_format).filter(|_| self.data_type.is_numeric())
        };
        let with =
            |decimal_separator| number(&TextFormat { decimal_separator, grouped: true, ..TextFormat::default() });
        let wider = match number(text_format) {
            Some(number) if !self.data_type.is_floating() && number.double().is_some() => "double",
            Some(number) if number.decimal(38, 18).is_some() => "decimal(38,18)",
            _ => "string",
        };
        let mut retype = format!("give `{name}` another `data_type`, such as `{wider}`, under the source's `columns`");
        // Stored values would be printed in one way, and the extracts may spell them in another.
        if wider == "string" && !self.data_type.is_integer() {
            retype
                .push_str(", and run `lakesnap backfill --rebuild` to read the earlier extracts as they were written");
        }
        let null_option = format!("if it means no value, add {} to `null_values`", self.quoted(value));
        let option = if USUAL_NULLS.contains(&value.to_lowercase().as_str()) || value.starts_with("0000-00-00") {
            &null_option
        } else if number(text_format).is_none() && with(b',').or(with(b'.')).is_some() {
            r#"set `decimal_separator` to `","` or `"."`"#
        } else if self.data_type.is_temporal() {
            "set `date_format` or `timestamp_format`"
        } else {
            return retype;
        };
        format!("{option} under the source's `external`; or {retype}")
    }
}
