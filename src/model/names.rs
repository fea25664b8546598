//! Matching and suggesting names, and counting things in messages.

/// The form in which column names are compared: letter case and surrounding spaces do not count.
pub fn normal_name(name: &str) -> String {
    name.trim().to_lowercase()
}

pub fn same_name(a: &str, b: &str) -> bool {
    a == b || normal_name(a) == normal_name(b)
}

/// The candidate that `name` is most likely a misspelling of.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = normal_name(name);
    let scored = candidates.into_iter().map(|c| (strsim::jaro_winkler(&name, &normal_name(c)), c));
    scored.filter(|(score, _)| *score > 0.7).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, c)| c)
}

/// `1 key`, `2 keys`.
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
