//! `import` of histories that dbt did not make, or made on Spark.

use crate::support::Sandbox;

const SERIES: &str = "d/{as_of}.csv";
const CHECK: &str = "unique_key: id, strategy: check, check_cols: all";
const NAMES: &str = "dbt_valid_from: eff_from, dbt_valid_to: eff_to";
const DIMENSION: &str = "id,v,eff_from,eff_to,current_flag
1,a,2024-01-01,2024-05-31,N
1,b,2024-06-01,2024-12-31,N
1,c,2025-01-01,9999-12-31,Y
2,a,2024-01-01,9999-12-31,Y
";

fn project(sandbox: &Sandbox, names: &str) {
    let config = format!("{CHECK}, dbt_valid_to_current: '9999-12-31', snapshot_meta_column_names: {{{names}}}");
    sandbox.snapshot("t", SERIES, &config);
}

#[test]
fn the_hints_lead_a_dimension_with_inclusive_ends_and_a_flag_to_a_sound_history() {
    let sandbox = Sandbox::new();
    sandbox.write("old.csv", DIMENSION).snapshot("t", SERIES, CHECK);
    sandbox.run("import t --from old.csv").exits(1).reports("`snapshot_meta_column_names`");
    project(&sandbox, NAMES);
    sandbox.run("import t --from old.csv").exits(1).reports("its ends look inclusive").reports("--inclusive-ends");
    sandbox.run("import t --from old.csv --inclusive-ends").exits(1).reports("`dbt_is_current: current_flag`");
    assert_eq!(sandbox.commits("t"), 0);
    project(&sandbox, &format!("{NAMES}, dbt_is_current: current_flag"));
    sandbox.ok("import t --from old.csv --inclusive-ends").prints("4 versions of 2 keys (2 live)");

    sandbox.put("d/2026-01-01.csv", "id,v\n1,c\n2,z\n").ok("snapshot").prints("1 changed");
    let table = sandbox.table("t");
    let ends = table.lines("id,v,current_flag,eff_to");
    let ends: Vec<_> = ends.iter().map(|line| &line[..line.rfind('-').unwrap() + 3]).collect();
    let expected = [
        "1,a,false,2024-06-01",
        "1,b,false,2025-01-01",
        "1,c,true,9999-12-31",
        "2,a,false,2026-01-01",
        "2,z,true,9999-12-31",
    ];
    assert_eq!(ends, expected);
    assert!(table.lines("dbt_scd_id").is_sorted_by(|a, b| a < b));
    sandbox.ok("verify");
}

#[test]
fn a_flag_that_contradicts_the_ends_is_refused() {
    let sandbox = Sandbox::new();
    project(&sandbox, &format!("{NAMES}, dbt_is_current: current_flag"));
    sandbox.write("old.csv", DIMENSION.replace("2024-12-31,N", "2024-12-31,Y"));
    sandbox.run("import t --from old.csv --inclusive-ends").exits(1).reports("is current, and it has an end");
}

#[test]
fn the_helper_columns_of_dbt_spark_open_no_versions() {
    let sandbox = Sandbox::new();
    let columns = "id,v,dbt_scd_id,dbt_updated_at,dbt_valid_from,dbt_valid_to,dbt_change_type,dbt_unique_key";
    sandbox
        .write("old.csv", format!("{columns}\n1,a,x,2025-01-01,2025-01-01,,insert,1\n"))
        .snapshot("t", SERIES, CHECK);
    sandbox.ok("import t --from old.csv");
    sandbox.put("d/2026-01-01.csv", "id,v\n1,a\n").ok("snapshot").prints("0 changed");
}
