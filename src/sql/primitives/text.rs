//! Letter case, and LIKE patterns.

use itertools::Itertools;

use super::{Arguments, Outcome, failed};
use crate::model::Dialect;
use crate::sql::dialect::unsure;

/// A few letters, such as `ß`, change to several or by their place in a word. Warehouses differ on those.
pub fn change_case(arguments: &Arguments, to_upper: bool) -> Outcome {
    let texts = arguments.text(0)?;
    let dialect = arguments.dialect;
    arguments.each_text(|row| {
        let text = texts.value(row);
        let whole = if to_upper { text.to_uppercase() } else { text.to_lowercase() };
        if text.is_ascii() || dialect.is_spark() {
            return Ok(Some(whole));
        }
        let by_letter: String = text.chars().map(|letter| one_letter(letter, to_upper, dialect)).collect();
        match dialect {
            Dialect::Postgres | Dialect::Redshift | Dialect::Duckdb => Ok(Some(by_letter)),
            Dialect::Common if whole != by_letter => {
                Err(unsure(dialect, format!("the letter case of `{text}`")).quoting(text))
            }
            _ => Ok(Some(whole)),
        }
    })
}

fn one_letter(letter: char, to_upper: bool, dialect: Dialect) -> char {
    match letter {
        'ß' if to_upper && dialect == Dialect::Duckdb => 'ẞ',
        _ if to_upper => letter.to_uppercase().exactly_one().unwrap_or(letter),
        _ => letter.to_lowercase().next().unwrap_or(letter),
    }
}

/// `_initcap(text, delimiters)`. With no delimiters, a word is a run of letters and digits.
pub fn initcap(arguments: &Arguments) -> Outcome {
    let texts = arguments.text(0)?;
    let delimiters = arguments.constant(1)?;
    let ends_word = |letter: char| match arguments.dialect {
        Dialect::Snowflake | Dialect::Bigquery if letter.is_ascii_whitespace() => true,
        _ if delimiters.is_empty() => !letter.is_alphanumeric(),
        _ => delimiters.contains(letter),
    };
    arguments.each_text(|row| {
        let letters = texts.value(row).chars();
        let pairs = std::iter::once(' ').chain(letters.clone()).zip(letters);
        let cased = pairs.map(|(before, letter)| one_letter(letter, ends_word(before), arguments.dialect));
        Ok(Some(cased.collect::<String>()))
    })
}

/// `_like_pattern(pattern, escape)` is the pattern with a backslash for its escape character, which may be none.
pub fn like_pattern(arguments: &Arguments) -> Outcome {
    let patterns = arguments.text(0)?;
    let escape = arguments.constant(1)?.chars().next();
    arguments.each_text(|row| {
        let mut translated = String::new();
        let mut letters = patterns.value(row).chars();
        while let Some(letter) = letters.next() {
            match letter {
                '\\' if arguments.dialect == Dialect::Common && escape.is_none() => {
                    return Err(unsure(arguments.dialect, "a backslash in a LIKE pattern"));
                }
                _ if Some(letter) == escape => {
                    translated.push('\\');
                    translated
                        .push(letters.next().ok_or_else(|| failed("a LIKE pattern ends with its escape character"))?);
                }
                '\\' => translated.push_str("\\\\"),
                _ => translated.push(letter),
            }
        }
        Ok(Some(translated))
    })
}
