//! A throwaway project to run the binary in, with its extracts and tables on disk or on S3.

mod proxy;
mod s3;
mod table;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock};

use futures::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt};
pub use proxy::proxy;
pub use s3::SERVER as S3;
pub use table::Table;
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Disk,
    S3,
}

/// A working folder for project files, and a *lake* for extracts and tables. On disk they are the same folder.
pub struct Sandbox {
    folder: TempDir,
    storage: Storage,
    store: Arc<dyn ObjectStore>,
    /// The lake's key in `store`.
    lake: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self::on(Storage::Disk)
    }

    pub fn on(storage: Storage) -> Self {
        let folder = TempDir::with_prefix("lakesnap-").unwrap();
        let (store, lake): (Arc<dyn ObjectStore>, _) = match storage {
            Storage::Disk => (Arc::new(LocalFileSystem::new()), folder.path().to_str().unwrap()[1..].to_owned()),
            Storage::S3 => (s3::SERVER.client(), uuid::Uuid::new_v4().to_string()),
        };
        Self { folder, storage, store, lake }
    }

    /// A copy of the repository's sample project.
    pub fn sample() -> Self {
        let sandbox = Self::new();
        sandbox.write("snapshots.yml", std::fs::read(repository().join("snapshots.yml")).unwrap());
        copy_folder(&repository().join("data"), &sandbox.path("data"));
        sandbox
    }

    /// A path in the working folder.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    /// Writes a file in the working folder. In text, `$LAKE` stands for the lake's path or URL.
    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> &Self {
        let path = self.path(relative);
        let content = content.as_ref();
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        match str::from_utf8(content) {
            Ok(text) => std::fs::write(path, text.replace("$LAKE", &self.lake())).unwrap(),
            Err(_) => std::fs::write(path, content).unwrap(),
        }
        self
    }

    pub fn read(&self, relative: &str) -> String {
        std::fs::read_to_string(self.path(relative)).unwrap_or_else(|error| panic!("{relative}: {error}"))
    }

    /// Writes a project whose one snapshot, `name`, reads `location` in the lake and is stored at `warehouse/<name>`.
    /// `config` is the inside of a YAML flow mapping.
    pub fn snapshot(&self, name: &str, location: &str, config: &str) -> &Self {
        let snapshot = format!("{{name: {name}, relation: '$LAKE/{location}', config: {{{config}}}}}");
        self.write("snapshots.yml", format!("warehouse: $LAKE/warehouse\nsnapshots:\n  - {snapshot}\n"))
    }

    /// The lake's path or URL.
    pub fn lake(&self) -> String {
        match self.storage {
            Storage::Disk => format!("/{}", self.lake),
            Storage::S3 => format!("s3://{}/{}", s3::SERVER.bucket, self.lake),
        }
    }

    fn key(&self, relative: &str) -> Key {
        Key::parse(format!("{}/{relative}", self.lake)).unwrap()
    }

    /// Writes a file in the lake.
    pub fn put(&self, relative: &str, content: impl AsRef<[u8]>) -> &Self {
        RUNTIME.block_on(self.store.put(&self.key(relative), content.as_ref().to_vec().into())).unwrap();
        self
    }

    pub fn get(&self, relative: &str) -> Vec<u8> {
        RUNTIME.block_on(async { self.store.get(&self.key(relative)).await?.bytes().await }).unwrap().into()
    }

    pub fn delete(&self, relative: &str) {
        RUNTIME.block_on(self.store.delete(&self.key(relative))).unwrap();
    }

    /// Sets the modification time of a file on disk to this many seconds ago.
    pub fn age(&self, relative: &str, seconds: u64) -> &Self {
        let modified = std::time::SystemTime::now() - std::time::Duration::from_secs(seconds);
        std::fs::File::open(self.path(relative)).unwrap().set_modified(modified).unwrap();
        self
    }

    /// The files below a folder of the lake, in order, relative to the lake.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let objects: Vec<_> = RUNTIME.block_on(self.store.list(Some(&self.key(folder))).try_collect()).unwrap();
        let mut names: Vec<_> = objects.iter().map(|o| o.location.as_ref()[self.lake.len() + 1..].to_owned()).collect();
        names.sort();
        names
    }

    /// The files of the tables and of `target/` that hold a text, in their bytes or in their decoded rows.
    pub fn files_holding(&self, text: &str) -> Vec<String> {
        let holds = |name: &String| {
            let bytes = bytes::Bytes::from(self.get(name));
            let reader = parquet::arrow::arrow_reader::ParquetRecordBatchReader::try_new(bytes.clone(), 1024);
            let mut json = arrow::json::LineDelimitedWriter::new(bytes.to_vec());
            reader.into_iter().flatten().for_each(|batch| json.write(&batch.unwrap()).unwrap());
            memchr::memmem::find(&json.into_inner(), text.as_bytes()).is_some()
        };
        [self.list("warehouse"), self.list("target")].concat().into_iter().filter(holds).collect()
    }

    /// How many commits the table `warehouse/<name>` has. A missing table has none.
    pub fn commits(&self, name: &str) -> usize {
        self.list(&format!("warehouse/{name}/_delta_log")).iter().filter(|file| file.ends_with(".json")).count()
    }

    /// The table `warehouse/<name>`, as the Delta kernel reads it.
    pub fn table(&self, name: &str) -> Table {
        let scheme = if self.storage == Storage::Disk { "file://" } else { "" };
        Table::read(self.store.clone(), &format!("{scheme}{}/warehouse/{name}/", self.lake()))
    }

    /// The binary with these arguments, which are split as a shell would, and none of the caller's environment.
    /// `$LAKE` stands for the lake's path or URL.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lakesnap"));
        command.args(shlex::split(&arguments.replace("$LAKE", &self.lake())).expect("quotes are balanced"));
        command.current_dir(self.folder.path()).stdin(Stdio::null());
        command.env_clear().env("HOME", self.folder.path()).env("AWS_EC2_METADATA_DISABLED", "true");
        if self.storage == Storage::S3 {
            command.envs(s3::SERVER.variables());
        }
        command
    }

    pub fn run(&self, arguments: &str) -> Run {
        Run::of(&mut self.command(arguments))
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn ok(&self, arguments: &str) -> Run {
        self.run(arguments).exits(0)
    }
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn copy_folder(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name())),
            false => _ = std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap(),
        }
    }
}

/// A finished command.
pub struct Run {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    arguments: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
            arguments: format!("{:?}", command.get_args().collect::<Vec<_>>()),
        }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self}");
        self
    }

    /// Asserts that stdout holds `text`.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no `{text}` on stdout of {self}");
        self
    }

    /// Asserts that stderr holds `text`.
    #[track_caller]
    pub fn reports(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no `{text}` on stderr of {self}");
        self
    }

    /// The arguments of the first lakesnap command that stderr recommends.
    #[track_caller]
    pub fn advice(&self) -> &str {
        let command = self.stderr.split_once("`lakesnap ").and_then(|(_, rest)| rest.split('`').next());
        command.unwrap_or_else(|| panic!("no command is recommended by {self}"))
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self}"))
    }
}

impl std::fmt::Display for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { code, stdout, stderr, arguments } = self;
        write!(f, "lakesnap {arguments}, which exited {code}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}
