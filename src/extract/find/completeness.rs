//! Which of the files at a location are an extract's data, and whether they are all there.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::LazyLock;

use itertools::Itertools;
use serde_json::Value;

use super::listing::DeltaLog;
use super::{Completeness, Listed, Skip, pattern};
use crate::extract::formats::{delta, dms};
use crate::model::{Error, FileFormat, Micros, Result, Source, counted};
use crate::storage::{Object, StorePath};

pub const SUCCESS_FILE: &str = "_SUCCESS";

/// What writers and desktops leave beside data, besides names that start with `_` or `.`.
const NOT_DATA_ENDINGS: [&str; 9] =
    [".crc", ".md5", ".sha1", ".sha256", ".sha512", ".done", ".md", ".manifest", "_$folder$"];
const NOT_DATA_NAMES: [&str; 9] = [
    "manifest",
    "manifest.json",
    "md5sums",
    "sha256sums",
    "readme",
    "readme.txt",
    "thumbs.db",
    "desktop.ini",
    "success",
];

/// What copying programs add to a file's name until it is whole.
const UNFINISHED_ENDINGS: [&str; 7] =
    [".part", ".partial", ".tmp", ".filepart", ".crdownload", ".inprogress", "._copying_"];

/// A Hive folder such as `_region=eu` is data all the same.
pub fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || (name.starts_with('_') && !name.contains('=')) || name.starts_with("~$")
}

/// The files that a location matched for one extract.
pub struct Candidate {
    pub label: String,
    pub as_of: Option<Micros>,
    /// What each `{as_of}` stood for.
    pub dates: Vec<String>,
    pub folder: StorePath,
    pub not_columns: BTreeSet<String>,
    /// The file that the location names outright, which is data whatever it is called.
    pub named: Vec<Object>,
    pub below: Vec<Object>,
    /// Its folder holds one that the location does not match.
    pub has_success_file: bool,
}

impl Candidate {
    pub fn new(label: String, folder: StorePath) -> Self {
        let (dates, not_columns, named, below) = Default::default();
        Self { label, as_of: None, dates, folder, not_columns, named, below, has_success_file: false }
    }

    /// `None` for an extract of a series whose files are all skipped.
    pub fn judge(self, source: &Source, root: &StorePath, skip: &Skip) -> Result<Option<Listed>> {
        let options = &source.options;
        let mut listed = Listed {
            footers: Default::default(),
            label: self.label.clone(),
            as_of: self.as_of,
            files: Vec::new(),
            completeness: Completeness::Complete,
            has_success_file: self.has_success_file || self.has(SUCCESS_FILE),
            is_vouched_for: options.manifest.is_some(),
            missing_parts: None,
            root: root.clone(),
            folder: self.folder.clone(),
            not_columns: self.not_columns.clone(),
            delta: None,
            is_dms: options.file_format == Some(FileFormat::Dms),
            awaits_only_files: false,
        };
        let commits = self.commits();
        if let Some(latest) = commits.last() {
            listed.files.push(latest.clone());
            listed.delta = Some(DeltaLog { commits: commits.into(), is_log: false });
            return Ok(Some(listed));
        }

        let dates = self.dates.iter().map(String::as_str).collect_vec();
        let [marker, manifest] = [&options.ready_marker, &options.manifest]
            .map(|name| name.as_ref().map(|name| pattern::fill(name, &dates)));
        let is_data = |file: &&Object| {
            let path = self.name_of(file);
            let name = file.place.name().to_lowercase();
            let is_sidecar =
                NOT_DATA_NAMES.contains(&name.as_str()) || NOT_DATA_ENDINGS.iter().any(|end| name.ends_with(end));
            !path.split('/').any(is_hidden) && !is_sidecar && !marker.iter().chain(&manifest).any(|name| name == path)
        };
        let is_unfinished = |file: &&Object| {
            let name = file.place.name().to_lowercase();
            let location = source.location.url.to_lowercase();
            UNFINISHED_ENDINGS.iter().any(|end| name.ends_with(end) && !location.ends_with(end))
        };
        let (unfinished, whole): (Vec<_>, Vec<_>) = self.below.iter().filter(is_data).partition(is_unfinished);
        listed.missing_parts = missing_parts(whole.iter().map(|file| self.name_of(file)));
        listed.files = self.named.iter().chain(whole).cloned().collect();

        let mut awaited = None;
        if let Some(name) = &marker {
            let written = self.beside(name)?.map(|marker| marker.version.modified);
            // A copying program may deliver the marker first.
            listed.is_vouched_for |= written >= listed.modified();
            awaited = written.is_none().then(|| format!("its `ready_marker`, `{name}`, is not there"));
        } else if self.has("_temporary/") && !self.has(SUCCESS_FILE) {
            awaited = Some("it has a `_temporary` folder and no `_SUCCESS`".to_owned());
        }
        let mut missing = Vec::new();
        if let Some(name) = &manifest {
            match self.beside(name)? {
                Some(manifest) => missing = self.keep_listed(&mut listed.files, &manifest, skip)?,
                None => awaited = Some(format!("its `manifest`, `{name}`, is not there")),
            }
        }

        let is_declared_done = marker.is_some() || manifest.is_some() || self.has(SUCCESS_FILE);
        if let Some(file) = unfinished.iter().find(|file| !skip.has_name(&file.place) && !is_declared_done) {
            listed.awaits_only_files = awaited.is_none();
            awaited.get_or_insert_with(|| format!("`{}` is still being written", self.name_of(file)));
        }

        let had_files = !listed.files.is_empty();
        listed.files.retain(|file| !skip.has_name(&file.place));
        if had_files && listed.files.is_empty() && self.as_of.is_some() {
            return Ok(None);
        }
        if options.file_format == Some(FileFormat::Dms) {
            listed.files.sort_by_key(|file| !dms::is_load(file));
        }
        let incomplete = |cause: &str, fix: &str| {
            let skip = if self.as_of.is_some() { ", or add its date to `skip`" } else { "" };
            Error::refused(format!("{} {cause}", self.label)).hint(format!("nothing was written; {fix}{skip}"))
        };
        listed.completeness = if let Some(cause) = awaited {
            Completeness::Waiting(incomplete(
                &format!("is not complete: {cause}"),
                "run again once its writer has finished",
            ))
        } else if !missing.is_empty() {
            let cause = format!("lacks {} of its manifest", counted(missing.len(), "file"));
            Completeness::Incomplete(incomplete(&cause, "restore what is missing").details(missing.into_iter().take(5)))
        } else if listed.files.is_empty() {
            Completeness::Incomplete(incomplete(
                "holds no data files",
                "check the location; names that start with `_` or `.` are not data",
            ))
        } else if options.file_format == Some(FileFormat::Delta) {
            Completeness::Incomplete(incomplete(
                "is not a Delta table: it has no `_delta_log`",
                "check the location and `file_format`",
            ))
        } else {
            Completeness::Complete
        };
        Ok(Some(listed))
    }

    fn name_of<'a>(&self, file: &'a Object) -> &'a str {
        file.place.relative_to(&self.folder)
    }

    fn has(&self, start: &str) -> bool {
        self.below.iter().any(|file| self.name_of(file).starts_with(start))
    }

    /// A file in the extract's folder, which the location need not match.
    fn beside(&self, name: &str) -> Result<Option<Object>> {
        match self.below.iter().find(|file| self.name_of(file) == name) {
            Some(file) => Ok(Some(file.clone())),
            None => self.folder.join(name).head(),
        }
    }

    /// Those of a Delta table, oldest first.
    fn commits(&self) -> Vec<Object> {
        let is_commit = |file: &&Object| {
            self.name_of(file).strip_prefix("_delta_log/") == Some(file.place.name())
                && delta::version_of(file).is_some()
        };
        self.below.iter().filter(is_commit).sorted_by_key(|file| delta::version_of(file)).cloned().collect()
    }

    /// Keeps the files that the manifest lists, and describes those that are missing or of another size.
    fn keep_listed(&self, files: &mut Vec<Object>, manifest: &Object, skip: &Skip) -> Result<Vec<String>> {
        let entries = entries_of(&manifest.read(0..manifest.size())?).ok_or_else(|| {
            Error::refused(format!("{} is damaged, cut off or not a manifest", manifest.place))
                .hint("a manifest is JSON with `entries[].url`, a JSON list of paths, or one path on each line")
        })?;
        let by_name: HashMap<_, _> = files.iter().map(|file| (self.name_of(file), file)).collect();
        let mut kept = BTreeSet::new();
        let mut missing = Vec::new();
        for (url, size) in entries.iter().filter(|(url, _)| !skip.has_text(url)) {
            // The extract may have been copied since, so only the end of each URL counts.
            let mut tails = std::iter::once(url.as_str()).chain(url.match_indices('/').map(|(at, _)| &url[at + 1..]));
            match (tails.find_map(|tail| by_name.get_key_value(tail)), size) {
                (Some((name, file)), Some(size)) if file.size() != *size => {
                    missing.push(format!("{name} has {} bytes, not {size}", file.size()));
                }
                (Some((name, _)), _) => _ = kept.insert((*name).to_owned()),
                (None, _) => missing.push(crate::model::Location::new(url).to_string()),
            }
        }
        files.retain(|file| kept.contains(self.name_of(file)));
        Ok(missing)
    }
}

/// Says so if names such as `part-00003-of-00010` state more parts than their folder has.
fn missing_parts<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    static NUMBERED: LazyLock<regex::Regex> = LazyLock::new(|| {
        regex::Regex::new(r"(?:^|[^0-9])([0-9]{1,6})[-_]of[-_]([0-9]{1,6})(?:[^0-9]|$)").expect("the pattern is valid")
    });
    let mut found: BTreeMap<_, BTreeSet<u32>> = BTreeMap::new();
    for path in names.filter(|path| path.contains("of")) {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        let digits = NUMBERED.captures(name).map(|numbers| numbers.extract::<2>().1);
        // In `week_01_of_2024` the total is a year.
        let digits =
            digits.filter(|[part, total]| part.len() == total.len() || total.trim_start_matches('0').len() < 4);
        let numbers = digits.map(|digits| digits.map(str::parse::<u32>));
        if let Some([Ok(part), Ok(total)]) = numbers
            && part <= total
        {
            found.entry((folder, total)).or_default().insert(part);
        }
    }
    let ((_, total), parts) = found.into_iter().find(|((_, total), parts)| parts.len() < *total as usize)?;
    Some(format!("its names state {total} parts, and it has {}", parts.len()))
}

/// Each entry's path or URL, and its size if it is given.
fn entries_of(manifest: &[u8]) -> Option<Vec<(String, Option<u64>)>> {
    let text = str::from_utf8(manifest).ok()?.trim_start_matches('\u{feff}').trim();
    if !text.starts_with(['{', '[']) {
        return Some(
            text.lines().map(str::trim).filter(|line| !line.is_empty()).map(|line| (line.into(), None)).collect(),
        );
    }
    let json: Value = serde_json::from_str(text).ok()?;
    let entry = |entry: &Value| {
        let url = entry.get("url").or(entry.get("path")).unwrap_or(entry).as_str()?;
        Some((url.to_owned(), entry.pointer("/meta/content_length").or(entry.get("size")).and_then(Value::as_u64)))
    };
    json.get("entries").or(json.get("files")).unwrap_or(&json).as_array()?.iter().map(entry).collect()
}
