//! Numbers written as text, read exactly or not at all.

use std::fmt::LowerExp;

use super::text_format::TextFormat;

const POWERS_OF_TEN: [u128; 39] = {
    let mut powers = [1; 39];
    let mut index = 1;
    while index < powers.len() {
        powers[index] = powers[index - 1] * 10;
        index += 1;
    }
    powers
};

/// The signs that Postgres prints with `money`, in its usual locales.
pub const CURRENCIES: [char; 4] = ['$', '€', '£', '¥'];

/// A finite number of up to 38 digits: `digits` times ten to the power of `exponent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Number {
    negative: bool,
    digits: u128,
    exponent: i32,
    /// Whether it was written with an exponent.
    pub scientific: bool,
}

impl Number {
    /// Leading zeros and a plus sign would be lost, so they are numbers only where the type was declared.
    #[inline]
    pub fn parse(text: &[u8], text_format: &TextFormat) -> Option<Self> {
        Self::signed(text, text_format).or_else(|| Self::typeset(text, text_format))
    }

    /// A true minus sign and no-break spaces between thousands; under a declared type, also an accountant's
    /// `(12.50)` and `12.50-`, a currency's sign, and thousands set off by spaces or apostrophes.
    #[cold]
    fn typeset(text: &[u8], text_format: &TextFormat) -> Option<Self> {
        let text = str::from_utf8(text).ok().filter(|text| !text.is_ascii() || text_format.declared)?.trim();
        let amount = text.replacen(CURRENCIES, "", usize::from(text_format.declared));
        let is_money = amount.len() < text.len();
        let text = amount.trim();
        let owed = text.strip_prefix('(').and_then(|inner| inner.strip_suffix(')')).or(text.strip_suffix('-'));
        let negated = text.strip_prefix('\u{2212}').or(owed.filter(|_| text_format.declared));
        let is_gap =
            |c| matches!(c, '\u{a0}' | '\u{202f}') || (text_format.declared && matches!(c, ' ' | '\'' | '\u{2019}'));
        let thousands = if text_format.decimal_separator == b',' { "." } else { "," };
        let digits = negated.unwrap_or(text);
        let grouped = text_format.grouped || is_money || (digits.contains(is_gap) && !digits.contains(thousands));
        let plain = format!("{}{}", if negated.is_some() { "-" } else { "" }, digits.replace(is_gap, thousands));
        Self::signed(plain.as_bytes(), &TextFormat { grouped, ..text_format.clone() })
    }

    #[inline]
    fn signed(text: &[u8], text_format: &TextFormat) -> Option<Self> {
        let (negative, text) = match text {
            [b'-', rest @ ..] => (true, rest),
            [b'+', rest @ ..] if text_format.declared => (false, rest),
            _ => (false, text),
        };
        if matches!(text, [b'0', b'0'..=b'9', ..]) && !text_format.declared {
            return None;
        }
        Self::short(negative, text, text_format.decimal_separator).or_else(|| Self::long(negative, text, text_format))
    }

    /// The usual case: digits that fit a machine word, with at most a point among them.
    #[inline]
    fn short(negative: bool, text: &[u8], separator: u8) -> Option<Self> {
        if text.len() > 19 || !text.last()?.is_ascii_digit() {
            return None;
        }
        let mut digits = 0u64;
        let mut exponent = 0;
        for (at, &byte) in text.iter().enumerate() {
            if byte.is_ascii_digit() {
                digits = digits * 10 + u64::from(byte - b'0');
            } else if byte == separator && exponent == 0 {
                exponent = at as i32 + 1 - text.len() as i32;
            } else {
                return None;
            }
        }
        Some(Self { negative, digits: digits.into(), exponent, scientific: false })
    }

    fn long(negative: bool, text: &[u8], text_format: &TextFormat) -> Option<Self> {
        let mut halves = text.splitn(2, |byte| matches!(byte, b'e' | b'E'));
        let mantissa = halves.next()?;
        let power = halves.next();
        let mut halves = mantissa.splitn(2, |byte| *byte == text_format.decimal_separator);
        let whole = halves.next()?;
        let fraction = halves.next().unwrap_or_default();
        let thousands = if text_format.decimal_separator == b',' { b'.' } else { b',' };
        let groups = || whole.split(|byte| *byte == thousands);
        let well_grouped = || {
            let leads = matches!(groups().next(), Some(first @ [b'1'..=b'9', ..]) if first.len() <= 3);
            text_format.grouped && leads && groups().skip(1).all(|group| group.len() == 3)
        };
        if !mantissa.last()?.is_ascii_digit() || (whole.contains(&thousands) && !well_grouped()) {
            return None;
        }
        let power: i16 = power.map_or(Some(0), |power| str::from_utf8(power).ok()?.parse().ok())?;
        let mut digits = 0;
        let mut exponent = i32::from(power) - i32::try_from(fraction.len()).ok()?;
        for &byte in groups().flatten().chain(fraction) {
            match byte {
                b'0'..=b'9' if digits < POWERS_OF_TEN[37] => digits = digits * 10 + u128::from(byte - b'0'),
                b'0' => exponent += 1,
                _ => return None,
            }
        }
        Some(Self { negative, digits, exponent, scientific: mantissa.len() < text.len() })
    }

    /// The same value with no trailing zeros.
    fn reduced(mut self) -> Self {
        while self.digits != 0 && self.digits.is_multiple_of(10) {
            self.digits /= 10;
            self.exponent += 1;
        }
        self
    }

    fn length(&self) -> i32 {
        let short = u64::try_from(self.digits).map(u64::checked_ilog10);
        short.unwrap_or_else(|_| self.digits.checked_ilog10()).map_or(0, |log| log as i32 + 1)
    }

    pub fn significant_digits(self) -> i32 {
        self.reduced().length()
    }

    /// How many digits it has before its point, and how many were written after it.
    pub fn size(&self) -> (u32, u32) {
        ((self.length() + self.exponent).max(0) as u32, (-self.exponent).max(0) as u32)
    }

    /// The value in units of the last digit of a decimal type.
    #[inline]
    pub fn decimal(self, precision: u8, scale: i8) -> Option<i128> {
        let shift =
            |number: Self| usize::try_from(number.exponent + i32::from(scale)).ok().map(|by| (number.digits, by));
        let (digits, by) = if self.digits == 0 { (0, 0) } else { shift(self).or_else(|| shift(self.reduced()))? };
        let room = POWERS_OF_TEN.get(usize::from(precision).checked_sub(by)?)?;
        let units = (digits < *room).then(|| (digits * POWERS_OF_TEN[by]) as i128)?;
        Some(if self.negative { -units } else { units })
    }

    #[inline]
    pub fn integer<T: TryFrom<i128>>(self) -> Option<T> {
        self.decimal(19, 0)?.try_into().ok()
    }

    /// The nearest double, provided that it prints as these digits again.
    #[inline]
    pub fn double(self) -> Option<f64> {
        // Both operands are exact, so the one division rounds correctly.
        if self.digits < POWERS_OF_TEN[15] && (-18..=0).contains(&self.exponent) {
            let value = self.digits as u64 as f64 / POWERS_OF_TEN[-self.exponent as usize] as u64 as f64;
            return Some(if self.negative { -value } else { value });
        }
        self.float()
    }

    /// Whether it has the 17 digits that a program prints of a double which needs far fewer.
    pub fn is_long_print_of_double(self) -> bool {
        let shortest = || Self::parse(format!("{:e}", self.double()?).as_bytes(), &TextFormat::default());
        self.significant_digits() == 17 && shortest().is_some_and(|shortest| shortest.significant_digits() <= 15)
    }

    pub fn float<T: fast_float2::FastFloat + LowerExp>(self) -> Option<T> {
        let exact = self.reduced();
        let sign = if exact.negative { "-" } else { "" };
        let value: T = fast_float2::parse(format!("{sign}{}e{}", exact.digits, exact.exponent)).ok()?;
        let same = |printed: String| {
            let again = Self::parse(printed.as_bytes(), &TextFormat::default()).map(Self::reduced);
            again.is_some_and(|again| (again.digits, again.exponent) == (exact.digits, exact.exponent))
        };
        let places = (exact.length() - 1).max(0) as usize;
        (exact.digits == 0 || same(format!("{value:e}")) || same(format!("{value:.places$e}"))).then_some(value)
    }
}

/// `NaN` and the infinities, as databases and languages write them.
pub fn non_finite(text: &[u8]) -> Option<f64> {
    let (sign, word) = text.strip_prefix(b"-").map_or((1.0, text), |word| (-1.0, word));
    let is = |name: &str| word.eq_ignore_ascii_case(name.as_bytes());
    if is("nan") { Some(f64::NAN) } else { (is("inf") || is("infinity")).then_some(sign * f64::INFINITY) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn number(text: &str) -> Option<Number> {
        Number::parse(text.as_bytes(), &TextFormat::default())
    }

    #[test]
    fn decimals_are_exact_or_absent() {
        for (text, units) in [("1.5", 150), ("-0.01", -1), ("1.500", 150), (".5", 50), ("1e2", 10_000), ("0.000", 0)] {
            assert_eq!(number(text).unwrap().decimal(5, 2), Some(units), "{text}");
        }
        for text in ["1.255", "1000", "1e3", "1e-3", "1e300"] {
            assert_eq!(number(text).unwrap().decimal(5, 2), None, "{text}");
        }
        for text in ["007", "+5", "1.", "-", "", "1.2.3", "1,234", "1e", "e5", "0x10", "1 2"] {
            assert_eq!(number(text), None, "{text}");
        }
        assert_eq!(number("-9223372036854775808").unwrap().integer(), Some(i64::MIN));
        assert_eq!(number("9223372036854775808").unwrap().integer::<i64>(), None);
    }

    #[test]
    fn doubles_keep_every_digit() {
        for text in ["0.1", "0.30000000000000004", "0.10000000000000001", "-1.5e300", "5e-324", "99.999"] {
            assert_eq!(number(text).unwrap().double(), text.parse().ok(), "{text}");
        }
        for text in ["9007199254740993", "0.12345678901234567890", "1e400", "1e-400"] {
            assert_eq!(number(text).unwrap().double(), None, "{text}");
        }
    }

    #[test]
    fn typeset_numbers() {
        let declared = TextFormat { declared: true, ..TextFormat::default() };
        for text in ["\u{2212}1\u{a0}234.5", "(1234.50)", "1'234.5-", "-1 234.5"] {
            assert_eq!(Number::parse(text.as_bytes(), &declared).unwrap().decimal(9, 1), Some(-12345), "{text}");
            assert_eq!(number(text).is_some(), !text.is_ascii(), "{text}");
        }
        for text in ["12 34", "(-5)", "1,234 567"] {
            assert_eq!(Number::parse(text.as_bytes(), &declared), None, "{text}");
        }
    }

    #[test]
    fn thousands_come_in_threes() {
        let german = TextFormat { decimal_separator: b',', grouped: true, ..TextFormat::default() };
        let read = |text: &str| Number::parse(text.as_bytes(), &german)?.decimal(12, 2);
        assert_eq!(
            [read("1.234,5"), read("12,5"), read("1.5"), read("0.123")],
            [Some(123_450), Some(1250), None, None]
        );
    }
}
