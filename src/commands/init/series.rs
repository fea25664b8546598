//! Reading a location's name: where it has dates, and what its table is called.

use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;

use super::pattern;
use crate::context::Context;
use crate::model::{Location, Result, time};

/// Each way of writing a date in a path, and what stands for it in a location.
static DATES: LazyLock<[(Regex, &str); 3]> = LazyLock::new(|| {
    let bounded = |date: &str| pattern(&format!(r"(?:^|[^0-9])({date})(?:$|[^0-9])"));
    [
        (bounded(r"(?:19|20)\d\d-?\d\d-?\d\d(?:T\d\d:?\d\d:?\d\dZ?)?"), "{as_of}"),
        (bounded(r"(?:19|20)\d\d/\d\d/\d\d"), "{as_of:%Y/%m/%d}"),
        (bounded(r"year=\d{4}/month=\d\d/day=\d\d"), "{as_of:year=%Y/month=%m/day=%d}"),
    ]
});

/// `location`, with `{as_of}` where the names below it, or else its own last name, are dated.
pub fn pattern_of(location: &str, ctx: &Context) -> Result<String> {
    let place = ctx.stores.place(&Location::new(location))?;
    if location.contains(['{', '*', '?', '[']) {
        return Ok(location.to_owned());
    }
    let files = if place.head()?.is_some() { Vec::new() } else { place.list()? };
    let names = files.iter().map(|file| file.place.relative_to(&place)).collect_vec();
    if names.iter().any(|name| name.starts_with("_delta_log/")) {
        return Ok(location.to_owned());
    }
    let data = names.iter().filter(|name| !name.split('/').any(|part| part.starts_with(['_', '.'])));
    let folder = location.trim_end_matches('/');
    if let Ok(Some(below)) = data.map(|name| undated(name)).all_equal_value() {
        return Ok(format!("{folder}/{below}"));
    }
    let (above, last) = folder.split_at(folder.rfind('/').map_or(0, |slash| slash + 1));
    Ok(undated(last).map_or(location.to_owned(), |last| format!("{above}{last}{}", &location[folder.len()..])))
}

/// A path up to the end of its first dated name, with `{as_of}` for the date.
fn undated(path: &str) -> Option<String> {
    let found = DATES.iter().filter_map(|(date, mark)| Some((date.captures(path)?.get(1)?, *mark)));
    let found = found.filter(|(date, mark)| *mark != "{as_of}" || time::parse(date.as_str()).is_some());
    let (date, mark) = found.min_by_key(|(date, _)| date.start())?;
    let rest = path[date.end()..].split_inclusive('/').next().unwrap_or_default();
    Some(format!("{}{mark}{rest}", &path[..date.start()]))
}

/// The last name in a location that says something, as an identifier.
pub fn name_in(location: &str) -> String {
    static NOISE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\{as_of[^}]*\}|[^/]*=[^/]*|\.[^/]*"));
    let location = location.rsplit("://").next().unwrap_or(location).to_lowercase();
    let bare = NOISE.replace_all(&NOISE.replace_all(&location.replace("{as_of:", "/{as_of:"), " "), " ").into_owned();
    let words = |name: &str| name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).join("_");
    let name = bare.rsplit('/').map(words).find(|name| name.starts_with(|c: char| c.is_ascii_alphabetic()));
    name.unwrap_or_else(|| "extract".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_in_paths_become_as_of() {
        assert_eq!(undated("dt=2026-01-31/part-20260201.parquet").unwrap(), "dt={as_of}/");
        assert_eq!(undated("orders_20260131T020000.csv.gz").unwrap(), "orders_{as_of}.csv.gz");
        assert_eq!(undated("2026/01/31/a.csv").unwrap(), "{as_of:%Y/%m/%d}/");
        assert_eq!(undated("year=2026/month=01/day=31/a.csv").unwrap(), "{as_of:year=%Y/month=%m/day=%d}/");
        assert_eq!(undated("part-20269999.csv"), None);
    }

    #[test]
    fn a_table_is_named_after_its_location() {
        for location in
            ["s3://raw/orders/dt={as_of}/", "../Orders_{as_of}.csv.gz", "orders/*.csv", "orders/{as_of:%Y/%m}/"]
        {
            assert_eq!(name_in(location), "orders", "{location}");
        }
        assert_eq!(name_in("Price List.xlsx"), "price_list");
        assert_eq!(name_in("2026.csv"), "extract");
    }
}
