//! Text for people: safe on a terminal, and easy to read.

use std::borrow::Cow;
use std::time::Duration;

/// Spells out the characters that could drive a terminal or reorder a line. The escapes are JSON's.
pub fn harmless(text: &str) -> Cow<'_, str> {
    let is_harmful = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_harmful) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        match c {
            '\n' | '\r' | '\t' => safe.extend(c.escape_default()),
            c if is_harmful(c) => safe.push_str(&format!("\\u{:04x}", c as u32)),
            c => safe.push(c),
        }
    }
    Cow::Owned(safe)
}

/// [`harmless`], but line breaks stay, each followed by `indent`.
pub fn harmless_lines(text: &str, indent: &str) -> String {
    text.split('\n').map(harmless).collect::<Vec<_>>().join(&format!("\n{indent}"))
}

/// `0.04s`, `12.3s`.
pub fn seconds(elapsed: Duration) -> String {
    let decimals = if elapsed.as_secs() < 10 { 2 } else { 1 };
    format!("{:.decimals$}s", elapsed.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(harmless("a\x1b[2J\u{9b}\r\n\u{202e}é"), r"a\u001b[2J\u009b\r\n\u202eé");
        assert_eq!(harmless_lines("a\x07\nb", "  "), "a\\u0007\n  b");
    }
}
