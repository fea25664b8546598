//! Names that a series passes over, though a person would take them for extracts of it.

use std::collections::HashSet;

use itertools::Itertools;

use crate::extract::formats::without_compression;

/// A name's words, without letter case, punctuation or compression, and its numbers.
fn parts(name: &str) -> (String, Vec<String>) {
    let name = without_compression(name).to_lowercase();
    let numbers = name.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let words = name.chars().filter(|c| c.is_alphabetic() || *c == '/').collect();
    (words, numbers.map(|digits| digits.trim_start_matches('0').to_owned()).collect())
}

/// Those of `others` that differ from a `matched` name only in spelling, and hold another date.
pub fn among(others: &[&str], matched: &[&str]) -> Vec<String> {
    if others.is_empty() {
        return Vec::new();
    }
    let known: HashSet<_> = matched.iter().dedup().map(|name| parts(name)).collect();
    let shapes: HashSet<_> = known.iter().map(|(words, numbers)| (words.as_str(), numbers.len())).collect();
    let depth = matched.first().map_or(0, |name| name.split('/').count());
    let names = others.iter().map(|name| name.split('/').take(depth).join("/")).unique();
    let is_near = |name: &String| {
        let found = parts(name);
        !name.starts_with(['.', '_']) && shapes.contains(&(&found.0, found.1.len())) && !known.contains(&found)
    };
    names.filter(is_near).collect()
}
