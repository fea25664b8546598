//! The tasks of each stage. They call what a local run calls, and only get their input and send their output otherwise.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use itertools::Itertools;

use super::job_spec::JobSpec;
use super::messages::{Inbox, Message, Stage, TaskInput, TaskReport, Topic, parse};
use crate::engine::Job;
use crate::engine::matching::{self, Partition};
use crate::engine::row_changes::Changes;
use crate::engine::scan::{self, ExtractScanStats, StoredScan, StoredScanStats};
use crate::engine::shuffle::Buckets;
use crate::engine::write::{self, EarlySplices, Stored};
use crate::model::Result;
use crate::parallel::in_parallel;
use crate::storage::{StorePath, Stores};
use crate::table::UncommittedFiles;

/// A write task moves its changes to scratch space this much at a time.
const CHANGE_BYTES: usize = 8 << 20;

pub type Send<'a> = &'a (dyn Fn(Message) -> Result<()> + Sync);

/// Runs the tasks of `stage` that have messages. Each one's failure goes into its report.
pub fn work(spec: &str, stage: Stage, mut inbox: Inbox, stores: &Stores, send: Send) -> Result<()> {
    inbox.finish()?;
    let Some(first) = inbox.tasks().first() else { return Ok(()) };
    let loaded = JobSpec::load(spec, stores).and_then(|mut spec| {
        if stage == Stage::Match {
            spec.read_hidden_events(stores, inbox.scratch())?;
        }
        Ok(spec)
    });
    let spec = match loaded {
        Ok(spec) => spec,
        Err(error) => {
            let error = error
                .within("an executor cannot read the table's folder")
                .hint("nothing was written; executors take their credentials and endpoint from their own environment");
            let report = TaskReport { stage, task: *first, failure: Some(error), ..TaskReport::default() };
            return send(Message::notes(Stage::Driver, 0, 0, &report)?);
        }
    };
    let owners = owners(&spec);
    let run = |number: &u32| {
        let task = Task { spec: &spec, owners: &owners, inbox: &inbox, stores, send, number: *number, sent: 0.into() };
        let mut report = TaskReport { stage, task: *number, ..TaskReport::default() };
        let done = match stage {
            Stage::Scan => task.scan(&mut report),
            Stage::Match => task.match_keys(&mut report),
            Stage::Write | Stage::Driver => task.write(&mut report),
        };
        report.failure = done.err();
        report.bytes_sent = task.sent.load(Relaxed);
        if report.failure.is_some() && stage != Stage::Write {
            task.tell_all(Stage::Write, Topic::Halt)?;
        }
        send(Message::notes(Stage::Driver, *number as usize, 0, &report)?)
    };
    // Only a match task keeps to one core.
    if stage == Stage::Match {
        in_parallel(inbox.tasks(), run).map(drop)
    } else {
        inbox.tasks().iter().try_for_each(run)
    }
}

/// For each part of the job, the write task that its changes go to.
fn owners(spec: &JobSpec) -> Vec<Option<usize>> {
    let mut owners = vec![None; spec.scans.last().map_or(0, |parts| parts.end)];
    let parts_of = spec.scanned.iter().map(|scanned| (scanned.file, scanned.parts.clone())).into_group_map();
    for (task, write_task) in spec.write_tasks.iter().enumerate() {
        let stored = write_task.files.iter().filter_map(|file| parts_of.get(file)).flatten();
        stored.chain([&write_task.parts]).for_each(|parts| owners[parts.clone()].fill(Some(task)));
    }
    owners
}

struct Task<'a> {
    spec: &'a JobSpec,
    owners: &'a [Option<usize>],
    inbox: &'a Inbox,
    stores: &'a Stores,
    send: Send<'a>,
    number: u32,
    sent: AtomicU64,
}

impl Task<'_> {
    fn with_job<T>(&self, parts: &Range<usize>, work: impl FnOnce(&Job, &StorePath) -> Result<T>) -> Result<T> {
        self.spec.with_job(parts, self.stores, self.inbox.scratch(), work)
    }

    fn tell_all(&self, stage: Stage, topic: Topic) -> Result<()> {
        let tasks = 0..self.spec.task_counts()[stage as usize];
        tasks.into_iter().try_for_each(|task| (self.send)(Message::new(stage, task, topic, 0, &[])))
    }

    fn send_rows(&self, stage: Stage, task: usize, part: usize, rows: &[u8]) -> Result<()> {
        self.sent.fetch_add(rows.len() as u64, Relaxed);
        if rows.is_empty() { Ok(()) } else { (self.send)(Message::new(stage, task, Topic::Rows, part, rows)) }
    }

    fn send_records(&self, part: usize, records: &Buckets) -> Result<()> {
        records.0.iter().enumerate().try_for_each(|(task, rows)| self.send_rows(Stage::Match, task, part, rows))
    }

    fn receive(&self, report: &mut TaskReport, mut on_rows: impl FnMut(u32, Bytes) -> Result<()>) -> Result<TaskInput> {
        self.inbox.open(self.number, |part, rows| {
            report.bytes_received += rows.len() as u64;
            on_rows(part, rows)
        })
    }

    fn scan(&self, report: &mut TaskReport) -> Result<()> {
        let spec = self.spec;
        let parts = &self.spec.scans[self.number as usize];
        if self.number == 0 {
            [Stage::Match, Stage::Write].into_iter().try_for_each(|stage| self.tell_all(stage, Topic::Wake))?;
        }
        self.with_job(parts, |job, _| {
            let extracted = job.parts().zip(0..).filter(|(_, number)| parts.contains(number));
            report.notes = in_parallel(extracted, |((step, part), number)| {
                let (scanned, ()) = scan::extract_part(job, step, part, scan::AllRows, spec.partitions)?;
                self.send_records(number, &scanned.records)?;
                for task in (0..spec.partitions).filter(|_| !scanned.scan_stats.scopes.is_empty()) {
                    (self.send)(Message::notes(Stage::Match, task, number, &scanned.scan_stats.scopes)?)?;
                }
                Ok(ExtractScanStats { scopes: HashSet::new(), ..scanned.scan_stats })
            })?;
            if report.notes.iter().any(ExtractScanStats::has_faults) {
                self.tell_all(Stage::Write, Topic::Halt)?;
            }

            for scanned in spec.scanned.iter().filter(|scanned| scanned.parts.clone().any(|part| parts.contains(&part)))
            {
                let file = job.compiled.open(&job.files[scanned.file], job.scratch)?;
                let spans = file.spans.iter().zip(scanned.parts.clone()).filter(|(_, number)| parts.contains(number));
                in_parallel(spans, |(span, number)| {
                    let wanted = scanned
                        .history_after
                        .map_or(StoredScan::by(job), |earliest| StoredScan::of_history(job, earliest));
                    let (records, notes) =
                        scan::stored_part(job.compiled, job.stored_layout, &file, span, wanted, spec.partitions)?;
                    self.send_records(number, &records)?;
                    let owner = self.owners[number];
                    owner.map_or(Ok(()), |task| (self.send)(Message::notes(Stage::Write, task, number, &notes)?))
                })?;
            }
            Ok(())
        })
    }

    fn match_keys(&self, report: &mut TaskReport) -> Result<()> {
        let mut lists = Vec::new();
        let input = self.receive(report, |part, rows| {
            lists.push((part, rows));
            Ok(())
        })?;
        lists.sort_by_key(|(part, _)| *part);
        self.with_job(&(0..0), |job, _| {
            let mut scopes = Vec::new();
            let mut notes = input.notes.iter();
            let mut end = 0;
            for step in job.steps {
                end += step.extract.parts().len() as u32;
                let of_step = notes.take_while_ref(|(part, _)| *part < end).map(|(_, json)| parse::<Vec<u64>>(json));
                scopes.push(of_step.flatten_ok().collect::<Result<HashSet<_>>>()?);
            }
            let (changes, match_result) =
                matching::partition(job, &Partition::of(job, &lists, scopes.iter()), self.owners.len())?;
            report.match_result = match_result;
            if report.match_result.has_faults()
                || report.match_result.returning_keys.needed_history(self.spec.end_of_history).is_some()
            {
                return self.tell_all(Stage::Write, Topic::Halt);
            }
            let owned = changes.0.iter().zip(self.owners).enumerate();
            let mut owned = owned.filter_map(|(part, (changes, owner))| Some((part, changes, (*owner)?)));
            owned.try_for_each(|(part, changes, task)| self.send_rows(Stage::Write, task, part, changes))
        })
    }

    fn write(&self, report: &mut TaskReport) -> Result<()> {
        let spec = self.spec;
        let write_task = &self.spec.write_tasks[self.number as usize];
        let empty = || Buckets::new(self.owners.len(), 0);
        let mut block = Vec::new();
        let mut loose = empty();
        let mut loose_bytes = 0;
        let input = self.receive(report, |part, changes| {
            loose.0[part as usize].extend_from_slice(&changes);
            loose_bytes += changes.len();
            if loose_bytes >= CHANGE_BYTES {
                block.push(std::mem::replace(&mut loose, empty()).finish(self.inbox.scratch())?);
                loose_bytes = 0;
            }
            Ok(())
        })?;
        block.push(loose.finish(self.inbox.scratch())?);
        if input.is_halted {
            report.was_halted = true;
            return Ok(());
        }
        self.with_job(&write_task.parts, |job, table| {
            let scanned = spec.scanned.iter().filter(|scanned| write_task.files.contains(&scanned.file));
            let stored = in_parallel(scanned, |scanned| {
                let notes = input.notes.iter().filter(|(part, _)| scanned.parts.contains(&(*part as usize)));
                let notes: Vec<StoredScanStats> = notes.map(|(_, json)| parse(json)).try_collect()?;
                Ok(Stored::new(job.compiled.open(&job.files[scanned.file], job.scratch)?, scanned.parts.start, &notes))
            })?;
            let files = write_task.files.iter().map(|file| job.files[*file].clone()).collect_vec();
            let job = Job { files: &files, ..*job };
            let output = UncommittedFiles::new(table, 0);
            let files = write::all(&job, &stored, &[], &Changes(block), spec.keys, &output, EarlySplices::default())?;
            report.files = output.hand_over(|| Ok(files.into_iter().map(|file| file.add).collect()))?;
            Ok(())
        })
    }
}
