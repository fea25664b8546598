//! Listing a source's extracts, without reading any of their data.

mod completeness;
mod listing;
mod near_misses;
mod pattern;

use std::collections::{BTreeMap, HashSet};

pub use listing::{Completeness, Listed};

use crate::model::time::{self, DAY};
use crate::model::{Error, Location, Micros, Result, Source};
use crate::parallel::in_parallel;
use crate::storage::{Object, StorePath, Stores};
use completeness::Candidate;
use pattern::Pattern;

/// One extract for a plain location; for a series, all that are not skipped, oldest first.
pub fn discover(source: &Source, stores: &Stores) -> Result<Vec<Listed>> {
    discover_with_near_misses(source, stores).map(|(listed, _)| listed)
}

/// Also gives the names that would be further extracts of a series, but for their spelling.
pub fn discover_with_near_misses(source: &Source, stores: &Stores) -> Result<(Vec<Listed>, Vec<String>)> {
    let place = |url: &str| stores.place(&Location { url: url.to_owned(), ..source.location.clone() });
    let on_disk = |path: &str| !path.contains("://") && std::path::Path::new(path).exists();
    let (fixed, pattern) = pattern::split(&source.location.url, on_disk);
    let root = place(fixed)?;
    let skip = Skip::new(&source.options.skip);
    let (candidates, near_misses) = match pattern {
        Some(pattern) => matching(source, &root, &Pattern::new(pattern)?, &skip)?,
        None => (vec![file_or_folder(root.clone())?], Vec::new()),
    };
    let listed = in_parallel(candidates, |candidate| candidate.judge(source, &root, &skip))?;
    Ok((listed.into_iter().flatten().collect(), near_misses))
}

/// Asks first about whichever the name suggests, which mostly saves a request.
fn file_or_folder(place: StorePath) -> Result<Candidate> {
    let label = place.to_string();
    let is_likely_file = place.name().contains('.');
    let below = if is_likely_file { Vec::new() } else { place.list()? };
    let file = if below.is_empty() && !place.name().is_empty() { place.head()? } else { None };
    Ok(match file {
        Some(file) => Candidate { named: vec![file], ..Candidate::new(label, place.parent()) },
        None => Candidate { below: if is_likely_file { place.list()? } else { below }, ..Candidate::new(label, place) },
    })
}

/// The folders directly below `root` that a pattern may lead into, and every file that it may match.
fn reach(root: &StorePath, pattern: &Pattern) -> Result<(Vec<StorePath>, Vec<Object>)> {
    let (mut folders, mut files) = root.children()?;
    let all = folders.len();
    folders.retain(|folder| pattern.may_start_with(folder.name()));
    // One listing of everything takes fewer requests than one of each folder, unless most of it is something else.
    if !root.is_local() && folders.len() > 1 && folders.len() * 2 >= all {
        return Ok((folders, root.list()?));
    }
    let below = in_parallel(&folders, StorePath::list)?;
    files.extend(below.into_iter().flatten());
    files.sort_by(|a, b| a.place.relative_to(root).cmp(b.place.relative_to(root)));
    Ok((folders, files))
}

fn matching(
    source: &Source,
    root: &StorePath,
    pattern: &Pattern,
    skip: &Skip,
) -> Result<(Vec<Candidate>, Vec<String>)> {
    let (folders, files) = reach(root, pattern)?;
    let mut extracts = BTreeMap::new();
    let mut matched = Vec::new();
    let mut others = Vec::new();
    if !source.is_series() {
        extracts.insert(None, Candidate::new(source.location.to_string(), root.clone()));
    }
    // A dated folder with nothing in it is an extract too, and an incomplete one.
    let places = files.iter().map(|file| (&file.place, Some(file))).chain(folders.iter().map(|folder| (folder, None)));
    for (place, file) in places {
        let name = place.relative_to(root);
        let Some(found) = pattern.matches(name) else {
            others.extend((source.is_series() && !skip.has_name(place)).then_some(name));
            continue;
        };
        matched.push(found.matched);
        let hidden = |segment: &str| completeness::is_hidden(segment) && !pattern.spells(segment);
        if found.matched.split('/').any(hidden) {
            continue;
        }
        let as_of = pattern.as_of(&found.dates);
        if source.is_series() && as_of.is_none() {
            if skip.has_name(place) || found.dates.iter().any(|date| source.options.skip.iter().any(|s| s == date)) {
                continue;
            }
            return Err(Error::refused(format!("`{}` in {place} is not a real date", found.dates.join("` with `")))
                .hint("rename it, add it to `skip`, or give its layout in the location, as in `{as_of:%d%m%Y}`"));
        }
        let candidate = extracts.entry(as_of).or_insert_with(|| {
            let folders = name.split('/').count() - usize::from(file.is_some());
            let folder: Vec<_> = name.split('/').take(pattern.shared_depth().min(folders)).collect();
            let label = root.join(&pattern.filled(&found.dates)).to_string();
            let dates = found.dates.iter().map(|date| (*date).to_owned()).collect();
            Candidate { as_of, dates, ..Candidate::new(label, root.join(&folder.join("/"))) }
        });
        let dated = found.matched.split('/').filter(|segment| segment.contains('=') && pattern.spells(segment));
        candidate.not_columns.extend(dated.filter_map(|segment| Some(segment.split_once('=')?.0.to_owned())));
        candidate.below.extend(file.cloned());
    }
    let successes = files.iter().filter(|file| file.place.name() == completeness::SUCCESS_FILE);
    let finished: HashSet<_> = successes.map(|file| file.place.parent().to_string()).collect();
    for candidate in extracts.values_mut() {
        candidate.has_success_file = finished.contains(&candidate.folder.to_string());
    }
    let kept = |c: &Candidate| !(c.as_of.is_some_and(|as_of| skip.has_time(as_of) || skip.has_text(&c.label)));
    Ok((extracts.into_values().filter(kept).collect(), near_misses::among(&others, &matched)))
}

/// The entries of `skip`: whole days, single moments, and names.
struct Skip {
    times: Vec<std::ops::Range<Micros>>,
    names: Vec<(String, Option<globset::GlobMatcher>)>,
}

impl Skip {
    fn new(entries: &[String]) -> Self {
        let span =
            |entry: &String| time::parse(entry).map(|at| at..at + if entry.trim().len() <= 10 { DAY } else { 1 });
        let names = entries.iter().filter(|entry| span(entry).is_none()).map(|entry| {
            let name = entry.trim_start_matches("./").trim_end_matches('/');
            let glob = globset::GlobBuilder::new(name).literal_separator(true).build();
            (name.to_owned(), glob.ok().map(|glob| glob.compile_matcher()))
        });
        Self { times: entries.iter().filter_map(span).collect(), names: names.collect() }
    }

    fn has_time(&self, as_of: Micros) -> bool {
        self.times.iter().any(|span| span.contains(&as_of))
    }

    fn has_name(&self, place: &StorePath) -> bool {
        !self.names.is_empty() && self.has_text(&place.to_string())
    }

    /// Whether an entry is, or matches, the whole path or its last few segments.
    fn has_text(&self, path: &str) -> bool {
        let mut tails = std::iter::once(path).chain(path.match_indices('/').map(|(slash, _)| &path[slash + 1..]));
        tails.any(|tail| {
            self.names.iter().any(|(name, glob)| name == tail || glob.iter().any(|glob| glob.is_match(tail)))
        })
    }
}
