//! Postgres's own spellings of arrays, bytes and infinite times.

use std::borrow::Cow;

use super::calendar::{FIRST_INSTANT, LAST_INSTANT};
use crate::model::Micros;

/// Postgres writes an infinite time in lower case, and an infinite number with a capital.
pub fn infinity(text: &[u8]) -> Option<Micros> {
    match text {
        b"infinity" => Some(LAST_INSTANT),
        b"-infinity" => Some(FIRST_INSTANT),
        _ => None,
    }
}

/// The bytes of `\x4142`. Other text is its own bytes.
pub fn bytea(text: &[u8]) -> Cow<'_, [u8]> {
    text.strip_prefix(b"\\x").and_then(|digits| hex::decode(digits).ok()).map_or(text.into(), Cow::Owned)
}

/// The items of `{1,NULL,"a b"}`. One that is itself an array stays text.
pub fn array_items(text: &[u8]) -> Option<Vec<Option<Cow<'_, str>>>> {
    let mut rest = str::from_utf8(text).ok()?.strip_prefix('{')?.strip_suffix('}')?;
    let mut items = Vec::new();
    while !rest.is_empty() {
        let (item, after) = rest.split_at(item_length(rest)?);
        items.push(match item.strip_prefix('"') {
            Some(quoted) => Some(unescaped(quoted.strip_suffix('"')?)?.into()),
            None if item.is_empty() => return None,
            None => (!item.eq_ignore_ascii_case("null")).then_some(item.into()),
        });
        rest = after.strip_prefix(',').filter(|rest| !rest.is_empty()).or(after.is_empty().then_some(""))?;
    }
    Some(items)
}

/// Up to the first comma that is outside quotes and braces.
fn item_length(text: &str) -> Option<usize> {
    let mut depth = 0usize;
    let mut is_quoted = false;
    let mut bytes = text.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            b'{' => depth += 1,
            b'}' => depth = depth.checked_sub(1)?,
            b',' if depth == 0 => return Some(at),
            _ => {}
        }
    }
    (depth == 0 && !is_quoted).then_some(text.len())
}

fn unescaped(text: &str) -> Option<String> {
    let mut out = String::with_capacity(text.len());
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => out.push(letters.next()?),
            '"' => return None,
            _ => out.push(letter),
        }
    }
    Some(out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrays_are_split_as_postgres_writes_them() {
        let items = array_items(br#"{1,NULL,"NULL","a,\"b\\","",{2,"}"}}"#).unwrap();
        let expected = [Some("1"), None, Some("NULL"), Some(r#"a,"b\"#), Some(""), Some(r#"{2,"}"}"#)];
        assert_eq!(items.iter().map(Option::as_deref).collect::<Vec<_>>(), expected);
        assert_eq!(array_items(b"{}"), Some(Vec::new()));
        for wrong in [r#"{"a":1}"#, r#"{"a":"b"}"#, "{1,}", "{,1}", "{1", r#"{"a}"#, "{1}}"] {
            assert_eq!(array_items(wrong.as_bytes()), None, "{wrong}");
        }
    }
}
