//! A job as a file: all that a task needs to do its part, and no credentials.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::convert::{IpcSchemaEncoder, fb_to_schema};
use arrow::ipc::writer::DictionaryTracker;
use deltalake::kernel::Add;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::messages::parse;
use crate::engine::job_size::{JobSize, partition_count};
use crate::engine::{CompiledRules, ErasedKeys, HiddenEvents, Job, LogMarkers, Step, Tuning};
use crate::extract::ExtractSpec;
use crate::model::{Error, Location, Micros, Observer, Result, Rules};
use crate::scd::Policy;
use crate::storage::{Scratch, StorePath, Stores};
use crate::table::{DataFile, FileEntry, JOB_ENDING, Journal, Layout, STATE_FOLDER, UncommittedFiles};

/// What matching one partition may take on an executor.
const MATCH_BYTES: usize = 256 << 20;
/// A scan task reads at least this many rows, and more if there would be more than this many tasks.
const SCAN_ROWS: usize = 1 << 20;
const SCAN_TASKS: usize = 4096;
/// A write task takes on the rows of this many full files, and at most this many files of any size.
const TASK_FULL_FILES: usize = 4;
const TASK_FILES: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct JobSpec {
    table: String,
    rules: Rules,
    policy: Policy,
    tuning: Tuning,
    schema: Vec<u8>,
    zone: chrono_tz::Tz,
    now: Micros,
    stored_valid_to_current: Option<Micros>,
    has_mixed_times: bool,
    rewrites_all: bool,
    drops_deletion_vectors: bool,
    uses_deletion_vectors: bool,
    erased_keys: ErasedKeys,
    hidden_events_journals: [Journal; 2],
    /// Only match tasks read them.
    #[serde(skip)]
    hidden_events: HiddenEvents,
    steps: Arc<Vec<StepSpec>>,
    files: Vec<Add>,
    /// About how many the table will hold.
    pub keys: usize,
    /// The files whose spans are the parts after the extracts'.
    pub scanned: Vec<ScannedFile>,
    /// A key that returns before this needs history files that are not among those.
    pub end_of_history: Micros,
    /// The parts of each scan task.
    pub scans: Vec<Range<usize>>,
    pub partitions: usize,
    /// One for each write task. A dry run has none.
    pub write_tasks: Vec<WriteTask>,
}

#[derive(Serialize, Deserialize)]
struct StepSpec {
    extract: ExtractSpec,
    schema: Vec<u8>,
    label: String,
    as_of: Micros,
    written: Micros,
    dates: Vec<Micros>,
    previous: Option<Micros>,
    events_from: Micros,
    markers: LogMarkers,
}

#[derive(Serialize, Deserialize)]
pub struct ScannedFile {
    /// Its position among the job's files.
    pub file: usize,
    pub parts: Range<usize>,
    /// For a history file, the earliest time that matters.
    pub history_after: Option<Micros>,
}

/// What one write task is responsible for.
#[derive(Default, Serialize, Deserialize)]
pub struct WriteTask {
    /// Of the extracts.
    pub parts: Range<usize>,
    /// Positions among the job's files.
    pub files: Vec<usize>,
}

/// What all the attempts at a job have in common.
pub struct Preparation<'a> {
    job: &'a Job<'a>,
    stats: &'a JobSize<'a>,
    table: &'a StorePath,
    steps: Arc<Vec<StepSpec>>,
}

impl<'a> Preparation<'a> {
    pub fn new(job: &'a Job<'a>, stats: &'a JobSize<'a>, workspace: &'a UncommittedFiles) -> Result<Self> {
        let table = workspace.folder();
        // A table on disk means that the executors share this machine's files.
        let is_shared = |place: &StorePath| table.is_local() || !place.is_local();
        let steps = job.steps.iter().map(|step| {
            let new_file = || workspace.track(&FileEntry::new_name());
            let extract = step.extract.to_spec(is_shared, new_file, job.scratch.budget())?;
            let Step { as_of, written, previous, events_from, .. } = *step;
            Ok(StepSpec {
                extract,
                schema: encode(step.extract.schema()),
                label: step.label.into(),
                as_of,
                written,
                dates: step.dates.to_vec(),
                previous,
                events_from,
                markers: step.markers.clone(),
            })
        });
        Ok(Self { job, stats, table, steps: steps.collect::<Result<Vec<_>>>()?.into() })
    }

    /// Of the `history` files, the versions that ended after `earliest` are scanned too.
    pub fn spec(&self, history: &[DataFile], earliest: Micros, writes: bool) -> JobSpec {
        let Self { job, stats, .. } = *self;
        let mut rows = job.steps.iter().flat_map(|step| step.extract.parts()).map(|part| part.rows).collect_vec();
        let task_rows = TASK_FULL_FILES * job.tuning.file_rows(stats.keys);
        let mut write_tasks =
            runs(&rows, task_rows, usize::MAX).map(|parts| WriteTask { parts, files: Vec::new() }).collect_vec();

        let positions: HashMap<_, _> = job.files.iter().map(|file| &file.add.path).zip(0..).collect();
        let files = stats.current.iter().map(|file| (file, None)).chain(history.iter().map(|f| (f, Some(earliest))));
        let scanned = files.map(|(file, history_after)| {
            let first = rows.len();
            rows.extend(file.spans.iter().map(|span| span.rows.len()));
            ScannedFile { file: positions[&file.entry.add.path], parts: first..rows.len(), history_after }
        });
        let scanned = scanned.collect();

        // Files of one kind and size stay together, since a task can merge only its own.
        let sizes = job.files.iter().zip(0..).map(|(file, position)| {
            let rows = file.statistics().map_or(task_rows, |statistics| statistics.num_records as usize);
            (file.may_hold_open(job.stored_layout), rows, position)
        });
        let (_, sizes, by_size): (Vec<_>, Vec<_>, Vec<usize>) = sizes.sorted().multiunzip();
        write_tasks.extend(
            runs(&sizes, task_rows, TASK_FILES).map(|run| WriteTask { parts: 0..0, files: by_size[run].into() }),
        );

        let mut scans = runs(&rows, SCAN_ROWS.max(stats.rows / SCAN_TASKS), usize::MAX).collect_vec();
        scans.resize(scans.len().max(1), 0..0);
        JobSpec {
            table: self.table.to_string(),
            rules: job.rules.clone(),
            policy: job.policy,
            tuning: job.tuning.clone(),
            schema: encode(&job.compiled.layout.schema),
            zone: job.compiled.zone,
            now: job.compiled.now,
            stored_valid_to_current: job.stored_layout.valid_to_current,
            has_mixed_times: job.has_mixed_times,
            rewrites_all: job.rewrites_all,
            drops_deletion_vectors: job.drops_deletion_vectors,
            uses_deletion_vectors: job.uses_deletion_vectors,
            erased_keys: job.erased_keys.clone(),
            hidden_events_journals: job.hidden_events.journals(),
            hidden_events: HiddenEvents::default(),
            steps: self.steps.clone(),
            files: job.files.iter().map(|file| file.add.clone()).collect(),
            keys: stats.keys,
            scanned,
            end_of_history: if earliest == Micros::MAX { stats.end_of_history(job) } else { Micros::MIN },
            scans,
            partitions: partition_count(stats.keys, stats.rows, MATCH_BYTES),
            write_tasks: if writes { write_tasks } else { Vec::new() },
        }
    }
}

/// Cuts a list into runs that end once they reach `weight`, or `most` items.
fn runs(weights: &[usize], weight: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    let mut sum = 0;
    (1..=weights.len()).filter_map(move |end| {
        sum += weights[end - 1];
        (sum >= weight || end - start == most || end == weights.len()).then(|| {
            sum = 0;
            std::mem::replace(&mut start, end)..end
        })
    })
}

fn encode(schema: &Schema) -> Vec<u8> {
    let mut dictionaries = DictionaryTracker::new(false);
    IpcSchemaEncoder::new().with_dictionary_tracker(&mut dictionaries).schema_to_fb(schema).finished_data().to_vec()
}

fn decode(schema: &[u8]) -> Result<SchemaRef> {
    Ok(fb_to_schema(arrow::ipc::root_as_schema(schema).map_err(Error::internal)?).into())
}

impl JobSpec {
    /// Gives its URL.
    pub fn save(&self, workspace: &UncommittedFiles) -> Result<String> {
        let path = format!("{STATE_FOLDER}/{}{JOB_ENDING}", uuid::Uuid::new_v4());
        workspace.put(&path, serde_json::to_vec(self).map_err(Error::internal)?.into())?;
        Ok(workspace.folder().join(&path).to_string())
    }

    pub fn load(url: &str, stores: &Stores) -> Result<Self> {
        let found = stores.place(&Location::new(url))?.read()?;
        parse(&found.ok_or_else(|| Error::storage(format!("there is no {url}")))?)
    }

    pub fn read_hidden_events(&mut self, stores: &Stores, scratch: &Scratch) -> Result<()> {
        let table = stores.place(&Location::new(&self.table))?;
        self.hidden_events = HiddenEvents::read(self.hidden_events_journals.each_ref(), &table, scratch)?;
        Ok(())
    }

    pub fn task_counts(&self) -> [usize; 3] {
        [self.scans.len(), self.partitions, self.write_tasks.len()]
    }

    /// Lends the job and its table's folder to `work`, which may read the `parts` of the extracts.
    pub fn with_job<T>(
        &self,
        parts: &Range<usize>,
        stores: &Stores,
        scratch: &Scratch,
        work: impl FnOnce(&Job, &StorePath) -> Result<T>,
    ) -> Result<T> {
        let table = stores.place(&Location::new(&self.table))?;
        let layout = Layout::of(&decode(&self.schema)?, &self.rules)?;
        let mut extracts = Vec::new();
        let mut first = 0;
        for step in self.steps.iter() {
            let is_wanted = |part| parts.contains(&(first + part));
            let extract = step.extract.open(decode(&step.schema)?, is_wanted, stores, scratch)?;
            first += extract.parts().len();
            extracts.push(extract);
        }
        let steps = self.steps.iter().zip(&extracts).map(|(step, extract)| {
            let StepSpec { as_of, written, previous, events_from, .. } = *step;
            Step {
                extract,
                label: &step.label,
                as_of,
                written,
                dates: &step.dates,
                previous,
                events_from,
                markers: &step.markers,
            }
        });
        let observer: Observer = Arc::new(drop);
        let mut compiled = CompiledRules::new(&layout, &self.rules, self.zone, self.now)?;
        compiled.cuts_times = self.policy.has_cut_times;
        let job = Job {
            rules: &self.rules,
            policy: self.policy,
            tuning: &self.tuning,
            compiled: &compiled,
            has_mixed_times: self.has_mixed_times,
            steps: &steps.collect_vec(),
            files: &self.files.iter().map(|add| FileEntry::new(&table, add.clone())).collect_vec(),
            stored_layout: &Layout { valid_to_current: self.stored_valid_to_current, ..layout },
            rewrites_all: self.rewrites_all,
            uses_deletion_vectors: self.uses_deletion_vectors,
            drops_deletion_vectors: self.drops_deletion_vectors,
            // The driver does, once it has every task's result.
            check_effect: &|_| Ok(()),
            erased_keys: &self.erased_keys,
            hidden_events: &self.hidden_events,
            scratch,
            observer: &observer,
        };
        work(&job, &table)
    }
}
