//! Finding and reading a project's text files, and pointing at a line in one.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ignore::gitignore::Gitignore;

use crate::model::{Error, Result};

/// A line of a project file. It prints as `models/orders.sql:12`.
#[derive(Clone, Debug, Default)]
pub struct At {
    /// Relative to the project's folder.
    pub file: Arc<str>,
    /// From 1; 0 stands for the whole file.
    pub line: usize,
}

impl At {
    pub fn on_line(&self, line: usize) -> Self {
        Self { file: self.file.clone(), line }
    }

    pub fn error(&self, message: impl fmt::Display) -> Error {
        Error::config(message).within(self)
    }
}

impl fmt::Display for At {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => f.write_str(&self.file),
            line => write!(f, "{}:{line}", self.file),
        }
    }
}

/// A stretch of a project file, and where it starts.
#[derive(Clone, Debug, Default)]
pub struct Text {
    pub at: At,
    pub text: String,
}

impl Text {
    pub fn read(root: &Path, path: &Path) -> Result<Self> {
        let file = At { file: shown(root, path).into(), line: 0 };
        let bytes = std::fs::read(path).map_err(|error| file.error(format!("cannot be read: {error}")))?;
        match encoding_rs::UTF_8.decode(&bytes) {
            (_, _, true) => Err(file.error("is not UTF-8 text").hint("save it as UTF-8")),
            // SQL is part of a snapshot's definition, which must not change with the system that checked it out.
            (text, ..) => Ok(Self { at: file.on_line(1), text: text.replace("\r\n", "\n") }),
        }
    }

    /// The line that holds this byte.
    pub fn at_offset(&self, offset: usize) -> At {
        self.at.on_line(self.at.line + self.text[..offset].matches('\n').count())
    }
}

/// A path as messages and selectors write it.
pub fn shown(root: &Path, path: &Path) -> String {
    path.strip_prefix(root).unwrap_or(path).to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/")
}

/// A file under one of a project's folders.
pub struct Found {
    pub path: PathBuf,
    /// The folders between that one and the file.
    pub folders: Vec<String>,
    pub stem: String,
    /// In lower case.
    pub extension: String,
}

/// The patterns of a project's `.dbtignore`. As in dbt, one that cannot be read matches nothing.
pub fn ignored(root: &Path) -> Gitignore {
    Gitignore::new(root.join(".dbtignore")).0
}

/// The files below `folder` that are neither hidden nor `ignored`, in name order. A missing folder is empty.
pub fn below(folder: &Path, ignored: &Gitignore) -> Result<Vec<Found>> {
    let is_ignored =
        |path: &Path| path.starts_with(ignored.path()) && ignored.matched_path_or_any_parents(path, false).is_ignore();
    let is_hidden = |entry: &walkdir::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
    let text = |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().into_owned();
    let mut found = Vec::new();
    if !folder.is_dir() {
        return Ok(found);
    }
    let walk = walkdir::WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(|entry| !is_hidden(entry)) {
        let path = match entry {
            Ok(entry) if entry.file_type().is_file() && !is_ignored(entry.path()) => entry.into_path(),
            Ok(_) => continue,
            Err(error) => return Err(Error::config(format!("the project's files cannot be listed: {error}"))),
        };
        let between = path.strip_prefix(folder).ok().and_then(Path::parent);
        found.push(Found {
            folders: between.into_iter().flatten().map(|name| text(Some(name))).collect(),
            stem: text(path.file_stem()),
            extension: text(path.extension()).to_lowercase(),
            path,
        });
    }
    Ok(found)
}

/// A location as the user wrote it, with a relative path made absolute.
pub fn resolve(root: &Path, location: &str) -> String {
    let location = location.trim();
    if location.contains("://") {
        return location.to_owned();
    }
    let in_home = location.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    let path = in_home.unwrap_or_else(|| root.join(location));
    std::path::absolute(&path).unwrap_or(path).to_string_lossy().into_owned()
}
