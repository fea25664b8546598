//! Running a query over the tables that it is handed.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::models::Models;
use super::scan::Scan;
use super::session::execute;
use crate::columnar::Batches;
use crate::model::{Micros, Result, SqlSettings};
use crate::storage::Budget;

/// A query, and what each table name in it stands for.
#[derive(Clone)]
pub struct Select {
    pub sql: String,
    pub settings: SqlSettings,
    pub tables: BTreeMap<String, Table>,
}

impl Select {
    /// A query of lakesnap's own, in DataFusion's SQL.
    pub fn over(sql: String, name: &str, table: Table) -> Self {
        Self { sql, settings: SqlSettings::default(), tables: [(name.to_owned(), table)].into() }
    }
}

#[derive(Clone)]
pub enum Table {
    Scan(Arc<dyn Scan>),
    /// Queries that read one model share the pointer.
    View(Arc<Select>),
}

/// Streams the rows of `query`, in which `now()` is `now`. A query that only filters and computes columns keeps its
/// table's row order. Sorts, joins and groups spill to temporary files rather than pass the budget.
pub fn select(query: &Select, now: Micros, budget: &Budget) -> Result<(SchemaRef, Batches<'static>)> {
    execute(&Models::new(now, budget).plan_to_run(query)?, now, budget)
}

/// The columns of a query, in the types that its dialect knows them by. No rows are read.
pub fn columns(query: &Select, now: Micros, budget: &Budget) -> Result<SchemaRef> {
    Ok(Models::new(now, budget).plan(query)?.schema().inner().clone())
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray, TimestampMicrosecondArray};
    use arrow::util::display::array_value_to_string;
    use itertools::Itertools;

    use super::*;
    use crate::model::{ErrorKind, time};
    use crate::sql::names;

    /// `parts` parts of `rows` rows, numbered on from one part to the next. Every `Until` is 9999-12-31.
    struct Numbered {
        parts: usize,
        rows: i64,
        schema: SchemaRef,
    }

    fn numbered_batch(ids: std::ops::Range<i64>) -> RecordBatch {
        let until =
            TimestampMicrosecondArray::from_iter_values(ids.clone().map(|_| time::parse("9999-12-31").unwrap()));
        let names = StringViewArray::from_iter_values(ids.clone().map(|id| format!("the name of number {id}")));
        let columns: [(&str, ArrayRef); 3] = [
            ("ID", Arc::new(Int64Array::from_iter_values(ids))),
            ("Full Name", Arc::new(names)),
            ("Until", Arc::new(until.with_timezone("UTC"))),
        ];
        RecordBatch::try_from_iter(columns).unwrap()
    }

    impl Scan for Numbered {
        fn schema(&self) -> &SchemaRef {
            &self.schema
        }

        fn parts(&self) -> usize {
            self.parts
        }

        fn read(&self, part: usize, columns: &[usize]) -> Result<Batches<'_>> {
            let first = part as i64 * self.rows;
            Ok(Box::new([Ok(numbered_batch(first..first + self.rows).project(columns)?)].into_iter()))
        }

        /// As many parts as days have passed since 1970.
        fn as_of(&self, time: Micros) -> Result<Option<Arc<dyn Scan>>> {
            Ok(Some(numbered((time / time::DAY) as usize, self.rows)))
        }
    }

    fn numbered(parts: usize, rows: i64) -> Arc<dyn Scan> {
        Arc::new(Numbered { parts, rows, schema: numbered_batch(0..0).schema() })
    }

    fn run_on(scan: Arc<dyn Scan>, memory: usize, sql: &str) -> Result<String> {
        let mut tables = BTreeMap::from(["People", "crm.people"].map(|name| (name.into(), Table::Scan(scan.clone()))));
        let odd = "select id as Odd_Id from people where id % 2 = 1".to_owned();
        tables.insert("odd".into(), Table::View(Select::over(odd, "People", Table::Scan(scan)).into()));
        let query = Select { sql: sql.into(), settings: SqlSettings::default(), tables };
        let (schema, batches) = select(&query, 2 * time::DAY, &Budget::new(memory))?;
        let mut lines = vec![schema.fields().iter().map(|field| field.name()).join(",")];
        for batch in batches {
            let batch = batch?;
            let line = |row| batch.columns().iter().map(|column| array_value_to_string(column, row).unwrap()).join(",");
            lines.extend((0..batch.num_rows()).map(line));
        }
        Ok(lines.join(" "))
    }

    fn run(sql: &str) -> String {
        run_on(numbered(3, 2), 1 << 30, sql).unwrap()
    }

    #[test]
    fn names_match_in_any_case_and_keep_their_spelling() {
        assert_eq!(
            run(r#"select id, "full name" from PEOPLE p where P.Id = 1"#),
            "ID,Full Name 1,the name of number 1"
        );
        assert_eq!(run("with X as (select ID as id from CRM.People) select * from x where ID > 3"), "id 4 5");
        assert_eq!(run("select ODD_ID from odd"), "Odd_Id 1 3 5");
        assert_eq!(run("select COUNT(*) as N from crm.people join odd on people.id = odd_id"), "N 3");
    }

    #[test]
    fn the_year_9999_compares_with_text_dates_and_now() {
        let conditions =
            ["= '9999-12-31'", "= date '9999-12-31'", "= timestamp '9999-12-31'", "> now()", "> current_date + 1"];
        for condition in conditions {
            assert_eq!(run(&format!("select count(*) as n from people where until {condition}")), "n 6", "{condition}");
        }
        let united = "select until from people union select timestamp '9999-12-30' union select now() order by 1";
        assert_eq!(run(united), "Until 1970-01-03T00:00:00Z 9999-12-30T00:00:00Z 9999-12-31T00:00:00Z");
        let listed =
            "select count(*) as n from people, (values (timestamp '9999-12-31'), (now())) v(t) where t < until";
        assert_eq!(run(listed), "n 6");
        let either = "select max(case when id = 1 then until else now() end) as t from people";
        assert_eq!(run(either), "t 9999-12-31T00:00:00Z");
    }

    #[test]
    fn now_is_the_time_that_was_handed_in() {
        assert_eq!(run("select now() as t, current_date as d"), "t,d 1970-01-03T00:00:00Z,1970-01-03");
    }

    #[test]
    fn as_of_takes_a_name_and_any_constant_time() {
        assert_eq!(run("select people.id from as_of(people, '1970-01-02')"), "ID 0 1");
        assert_eq!(run("select count(*) as n from AS_OF('People', now() - interval '1 day')"), "n 2");
        let error = run_on(numbered(1, 1), 1 << 30, "select * from as_of(odd, '1970-01-02')").unwrap_err();
        assert_eq!(error.message, "`odd` is not a snapshot");
    }

    #[test]
    fn only_one_query_is_allowed() {
        let statements =
            ["copy people to 'x.csv'", "create table t as select 1", "select 1; select 2", "select 1 into t", ""];
        for sql in statements {
            assert_eq!(run_on(numbered(1, 1), 1 << 30, sql), Err(names::not_a_query()), "{sql}");
        }
        assert_eq!(run_on(numbered(1, 1), 1 << 30, "select nope from people").unwrap_err().kind, ErrorKind::Config);
    }

    #[test]
    fn a_join_past_the_budget_spills() {
        let sql = r#"select count(*) as n from people a join people b on a."full name" = b."full name""#;
        assert_eq!(run_on(numbered(100, 8000), 128_000_000, sql).unwrap(), "n 800000");
    }
}
