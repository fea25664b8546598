//! A bucket in memory, with a snapshot of made-up extracts in it.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Int32Array, Int64Array, RecordBatch, StringArray, StringViewArray,
    TimestampMicrosecondArray,
};
use arrow::datatypes::{DataType, Int64Type};
use fastrand::Rng;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use parquet::file::properties::WriterProperties;

use super::faulty_store::FaultyStore;
use super::model::{FIRST_VALID_FROM, OVERWRITTEN, Row, Version};
use crate::columnar::BATCH_ROWS;
use crate::commands::snapshot::{self, Options, Summary};
use crate::commands::{erase, verify};
use crate::context::Context;
use crate::engine::Tuning;
use crate::model::time::{self, DAY};
use crate::model::{
    Event, HardDeletes, Input, KeyLimit, Location, Micros, OverwriteCols, Result, Rules, Snapshot, Source, Strategy,
};
use crate::runtime::block_on;
use crate::storage::StorePath;
use crate::table::{DataFile, Table};

pub const BUCKET: &str = "s3://lake/";

pub fn day(number: usize) -> Micros {
    (20_000 + number as i64) * DAY
}

#[derive(Clone)]
pub struct Fixture {
    pub store: Arc<InMemory>,
    pub snapshot: Snapshot,
    pub memory_limit: usize,
    pub tuning: Tuning,
    pub now: Micros,
}

pub fn random_rules(rng: &mut Rng) -> Rules {
    let strategy = [Strategy::Timestamp, Strategy::Check][rng.usize(..2)];
    Rules {
        unique_key: vec!["id".into()],
        strategy,
        updated_at: (strategy == Strategy::Timestamp || rng.bool()).then(|| "updated_at".into()),
        hard_deletes: [HardDeletes::Ignore, HardDeletes::Invalidate, HardDeletes::NewRecord][rng.usize(..3)],
        valid_to_current: time::parse("9999-12-31").filter(|_| rng.u8(..3) == 0),
        ..Rules::default()
    }
}

/// Adds some of the options that make a table other than dbt's.
pub fn with_random_options(mut rules: Rules, rng: &mut Rng) -> Rules {
    rules.meta.is_current = rng.bool().then(|| "is_current".into());
    rules.first_valid_from = rng.bool().then(|| FIRST_VALID_FROM.into());
    rules.overwrite_cols = rng.bool().then(|| OverwriteCols::Listed(vec![OVERWRITTEN.into()]));
    rules
}

pub fn random_row(rng: &mut Rng, id: i64, updated_at: Micros, has_tier: bool) -> Row {
    let status = [None, Some(""), Some("a"), Some("longer than a view's twelve bytes")][rng.usize(..4)];
    Row { id, status: status.map(str::to_owned), tier: has_tier.then_some(rng.i64(..3).rem_euclid(3)), updated_at }
}

/// Keys come, go and return. Their times stand still, go back and leap ahead. A column appears and disappears.
pub fn random_series(rng: &mut Rng, keys: i64, days: usize) -> Vec<Vec<Row>> {
    let mut rows: Vec<_> = (0..keys).map(|id| random_row(rng, id, day(0) - DAY, false)).collect();
    let mut has_tier = false;
    let extracts = (0..days).map(|number| {
        has_tier ^= rng.u8(..6) == 0;
        for row in &mut rows {
            let now = day(number);
            let times = [
                now - rng.i64(0..DAY),
                now - rng.i64(0..DAY),
                now,
                row.updated_at,
                now - 3 * DAY,
                now + DAY,
                now + 900 * DAY,
            ];
            if rng.u8(..4) == 0 {
                let updated_at = times[rng.usize(..times.len())];
                *row = random_row(rng, row.id, updated_at, has_tier);
            }
            row.tier = row.tier.filter(|_| has_tier);
        }
        let mut present: Vec<_> = rows.iter().filter(|row| row.id == 0 || rng.u8(..6) > 0).cloned().collect();
        rng.shuffle(&mut present);
        present
    });
    extracts.collect()
}

impl Fixture {
    pub fn new(rules: Rules, location: &str) -> Self {
        let source = Source { location: Location::new(format!("{BUCKET}raw/{location}")), ..Source::default() };
        let snapshot = Snapshot {
            listing: Default::default(),
            masked_columns: Vec::new(),
            name: "t".into(),
            table: Location::new(format!("{BUCKET}table")),
            input: Input::Source(Box::new(source)),
            rules,
            max_deletes: KeyLimit::DEFAULT_DELETES,
            max_changes: None,
            on_late_data: Default::default(),
            on_schema_change: Default::default(),
            deletion_vectors: false,
            table_properties: Default::default(),
        };
        // A few rows then fill many files and key ranges, as millions would.
        let tuning = Tuning { least_file_rows: 8, key_range_rows: 16, ..Tuning::default() };
        Self { store: Arc::default(), snapshot, memory_limit: 1 << 30, tuning, now: day(1000) }
    }

    pub fn with_series(rules: Rules, series: &[Vec<Row>], rng: &mut Rng) -> Self {
        let fixture = Self::new(rules, "{as_of}/");
        for (number, rows) in series.iter().enumerate() {
            for (part, rows) in rows.chunks(rng.usize(rows.len().div_ceil(3)..=rows.len())).enumerate() {
                fixture.put_rows(&format!("{}/{part}.parquet", &time::text(day(number))[..10]), rows, rng);
            }
        }
        fixture
    }

    /// `plan` is the name of an execution plan, `distributed` or `chosen`.
    pub fn forcing(mut self, plan: &str) -> Self {
        match plan {
            "chosen" => {}
            "distributed" => self.tuning.distributed = true,
            _ => self.tuning.plan = Some(serde_json::from_value(plan.into()).unwrap()),
        }
        self
    }

    /// An independent copy.
    pub fn fork(&self) -> Self {
        Self { store: Arc::new(self.store.fork()), ..self.clone() }
    }

    pub fn put(&self, path: &str, bytes: Vec<u8>) {
        block_on(self.store.put(&path.into(), bytes.into())).unwrap();
    }

    /// Row groups, pages, codecs and the width of the integers all vary.
    pub fn put_rows(&self, name: &str, rows: &[Row], rng: &mut Rng) {
        let times = TimestampMicrosecondArray::from_iter_values(rows.iter().map(|row| row.updated_at));
        let mut columns: Vec<(&str, ArrayRef)> = vec![
            ("id", Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.id)))),
            ("status", Arc::new(StringArray::from_iter(rows.iter().map(|row| row.status.clone())))),
            ("updated_at", Arc::new(times)),
        ];
        if rows.iter().any(|row| row.tier.is_some()) {
            let tiers = Int32Array::from_iter(rows.iter().map(|row| row.tier.map(|tier| tier as i32)));
            columns.push((
                "tier",
                arrow::compute::cast(&tiers, if rng.u8(..4) > 0 { &DataType::Int32 } else { &DataType::Int64 })
                    .unwrap(),
            ));
        }
        rng.shuffle(&mut columns);
        let batch =
            RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, values)| (name, values, true)))
                .unwrap();
        // A large file keeps row groups that are longer than a batch.
        let scale = if rows.len() > BATCH_ROWS { BATCH_ROWS } else { 1 };
        let properties = WriterProperties::builder()
            .set_max_row_group_row_count(Some(rng.usize(3..40) * scale))
            .set_write_batch_size(2 * scale.isqrt())
            .set_data_page_row_count_limit(rng.usize(2..20) * scale.isqrt())
            .set_compression(["snappy", "uncompressed", "zstd(1)"][rng.usize(..3)].parse().unwrap());
        let mut writer =
            parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
        writer.write(&batch).unwrap();
        self.put(&format!("raw/{name}"), writer.into_inner().unwrap());
    }

    pub fn context(&self) -> Context {
        self.context_on(FaultyStore::sound(&self.store))
    }

    pub fn context_on(&self, store: Arc<FaultyStore>) -> Context {
        let mut ctx = Context::new(self.now).with_memory_limit(self.memory_limit);
        ctx.tuning = self.tuning.clone();
        ctx.stores.mount(BUCKET, store);
        ctx
    }

    pub fn place(&self, ctx: &Context) -> StorePath {
        ctx.stores.place(&self.snapshot.table).unwrap()
    }

    pub fn table(&self) -> Option<Table> {
        Table::open(&self.place(&self.context())).unwrap()
    }

    pub fn run_in(&self, ctx: &Context, options: &Options) -> Result<Summary> {
        // Made-up extracts are whole, though their files and keys come and go at random.
        let options = &Options { allow_incomplete: true, ..options.clone() };
        snapshot::run(&self.snapshot, options, ctx, &|_| Ok(()), &mut |_| {})
    }

    pub fn run(&self, options: Options) -> Summary {
        self.run_in(&self.context(), &options).unwrap()
    }

    /// Runs with the plans that each job took, in order. A plan that gives up is followed by `full_scan`.
    pub fn run_with_plans(&self, options: &Options) -> (Result<Summary>, Vec<String>) {
        let plans = Arc::new(parking_lot::Mutex::new(Vec::new()));
        let seen = plans.clone();
        let observe = move |event| match event {
            Event::Note(note) if note.starts_with("the cluster shuffled") => seen.lock().push("distributed".to_owned()),
            Event::Note(note) => seen
                .lock()
                .extend(note.strip_prefix("plan ").and_then(|rest| rest.split(':').next()).map(str::to_owned)),
            _ => {}
        };
        let result = self.run_in(&self.context().with_observer(Arc::new(observe)), options);
        (result, plans.lock().clone())
    }

    pub fn run_until(&self, number: usize) -> Summary {
        self.run(Options { as_of: Some(day(number)), ..Options::default() })
    }

    pub fn erase(&self, ctx: &Context, id: i64) -> Result<erase::Erased> {
        erase::run(&self.place(ctx), &erase::Request { keys: vec![id.to_string()], ..Default::default() }, ctx)
    }

    /// The table's versions in the model's order, once it has passed `verify`.
    pub fn versions(&self) -> Vec<Version> {
        let ctx = self.context();
        let mut versions: Vec<Version> = Vec::new();
        let Some(table) = self.table() else { return versions };
        assert_eq!(verify::run(&table.place, true, &ctx).unwrap().problems, [""; 0]);
        let layout = table.contents.layout().unwrap();
        for entry in &table.contents.files {
            let file = DataFile::open(entry, &layout.schema, &ctx.scratch()).unwrap();
            for batch in file.spans.iter().flat_map(|span| file.read_remaining(span, &layout.all_columns()).unwrap()) {
                let batch = batch.unwrap();
                let column =
                    |name, to| batch.column_by_name(name).map(|values| arrow::compute::cast(values, to).unwrap());
                let texts = |name| column(name, &DataType::Utf8View).map(|values| values.as_string_view().clone());
                let numbers =
                    |name| column(name, &DataType::Int64).map(|values| values.as_primitive::<Int64Type>().clone());
                let [status, scd_id, is_deleted] = ["status", "dbt_scd_id", "dbt_is_deleted"].map(texts);
                let [id, tier, own_time, updated_at, start, end] =
                    ["id", "tier", "updated_at", "dbt_updated_at", "dbt_valid_from", "dbt_valid_to"].map(numbers);
                for row in 0..batch.num_rows() {
                    let text = |values: &Option<StringViewArray>| {
                        values.as_ref().filter(|values| values.is_valid(row)).map(|values| values.value(row).to_owned())
                    };
                    let number = |values: &Option<Int64Array>| {
                        values.as_ref().filter(|values| values.is_valid(row)).map(|values| values.value(row))
                    };
                    assert!(layout.valid_to_current.is_none() || number(&end).is_some());
                    let id = number(&id).unwrap();
                    versions.push(Version {
                        id,
                        start: number(&start).unwrap(),
                        end: layout.end(number(&end)),
                        updated_at: number(&updated_at).unwrap(),
                        is_deleted: layout.is_deleted.is_some() && text(&is_deleted).unwrap() == "True",
                        row: Row {
                            id,
                            status: text(&status),
                            tier: number(&tier),
                            updated_at: number(&own_time).unwrap(),
                        },
                        scd_id: text(&scd_id).unwrap(),
                    });
                    let is_live = versions.last().is_some_and(|last| last.end.is_none() && !last.is_deleted);
                    let flag = batch.column_by_name("is_current").map(|flags| flags.as_boolean().value(row));
                    assert_eq!(flag, self.snapshot.rules.meta.is_current.as_ref().map(|_| is_live));
                }
            }
        }
        versions.sort();
        versions
    }
}
