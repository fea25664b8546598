//! Where a command's rows or page go: stdout, or a file that appears only once it is whole.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::console::Console;
use crate::model::{Error, Result};
use crate::storage::without_secrets;

pub enum Output {
    Stdout { console: Console, is_closed: bool },
    File { file: File, path: PathBuf, temporary: Option<TempPath> },
}

impl Output {
    pub fn open(path: Option<&Path>, console: &Console) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::Stdout { console: console.clone(), is_closed: false }) };
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::config(format!("cannot write `{}`: {cause}", without_secrets(&path.to_string_lossy())))
                .hint("give `--output` a file in a local folder that exists")
        };
        // A link, a pipe or a device is written through, since renaming would replace it.
        let (file, temporary) = if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            (File::create(path).map_err(|error| unusable(&error))?, None)
        } else {
            let permissions = path.metadata().map_or(Permissions::from_mode(0o666), |found| found.permissions());
            let folder = path.parent().unwrap_or(path);
            let temporary = tempfile::Builder::new().prefix(".lakesnap-").permissions(permissions).tempfile_in(folder);
            let (file, temporary) = temporary.map_err(|error| unusable(&error.kind()))?.into_parts();
            (file, Some(temporary))
        };
        Ok(Self::File { file, path: path.to_owned(), temporary })
    }

    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Stdout { console, is_closed } => {
                *is_closed = *is_closed || !console.print(bytes);
                if *is_closed { Err(Error::storage("stdout is closed")) } else { Ok(()) }
            }
            Self::File { file, path, .. } => file.write_all(bytes).map_err(|error| cannot_write(path, &error)),
        }
    }

    /// Keeps the file only if all was `written`. A reader that stopped reading is no failure.
    pub fn finish(self, written: Result<()>) -> Result<()> {
        match self {
            Self::Stdout { is_closed: true, .. } => Ok(()),
            Self::File { path, temporary: Some(temporary), .. } => {
                written.and_then(|()| temporary.persist(&path).map_err(|failure| cannot_write(&path, &failure.error)))
            }
            _ => written,
        }
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> Error {
    Error::storage(format!("cannot write `{}`: {error}", path.display()))
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.put(bytes).map(|()| bytes.len())?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
