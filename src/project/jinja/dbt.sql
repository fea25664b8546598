{# The macros that dbt provides, for each dialect. A project's macro of the same name replaces one. #}

{% test unique(model, column_name) %}
select {{ column_name }} as unique_field, count(*) as n_records
from {{ model }}
where ({{ column_name }}) is not null
group by 1
having count(*) > 1
{% endtest %}

{% test not_null(model, column_name) %}
select * from {{ model }} where ({{ column_name }}) is null
{% endtest %}

{% test accepted_values(model, column_name, values, quote=true) %}
{%- if values is string or not values %}
{{- exceptions.raise_compiler_error('`accepted_values` needs `values`, a list') }}
{%- endif %}
select value_field, n_records
from (select {{ column_name }} as value_field, count(*) as n_records from {{ model }} group by 1) as counted
where value_field is not null and (value_field in (
{%- for value in values if value is not none -%}
    {#- A file's column is typed by its values, so a listed value need not fit that type. -#}
    {%- set text = "'" ~ escape_single_quotes(value) ~ "'" %}
    {%- set typed = "try_cast_to_type(" ~ text ~ ", value_field)" if __dialect__ == 'datafusion' else text %}
    {{ typed if quote and value is not boolean else value }}
    {{- '' if loop.last else ', ' }}
{%- endfor -%}
)) is not true
{% endtest %}

{% test relationships(model, column_name, to, field) %}
{#- Distinct values are matched first, since they are few and usually all have a parent. #}
with child as (select {{ column_name }} as from_field from {{ model }} where ({{ column_name }}) is not null),
orphans as (
    select found.from_field
    from (select {{ field }} as to_field from {{ to }}) as parent
    right anti join (select distinct from_field from child) as found on found.from_field = parent.to_field
)
select child.from_field from orphans right semi join child on child.from_field = orphans.from_field
{% endtest %}

{% macro generate_schema_name_for_env(custom_schema_name, node) -%}
{{ custom_schema_name | trim if custom_schema_name is not none and target.name == 'prod' else target.schema }}
{%- endmacro %}

{% macro default__generate_schema_name(custom_schema_name, node) -%}
{{ target.schema if custom_schema_name is none else target.schema ~ '_' ~ custom_schema_name | trim }}
{%- endmacro %}

{% macro default__generate_database_name(custom_database_name=none, node=none) -%}
{{ target.database if custom_database_name is none else custom_database_name }}
{%- endmacro %}

{% macro default__generate_alias_name(custom_alias_name=none, node=none) -%}
{{ custom_alias_name | trim if custom_alias_name else node.name }}
{%- endmacro %}

{% macro is_incremental() %}{{ return(false) }}{% endmacro %}
{% macro should_full_refresh() %}{{ return(false) }}{% endmacro %}
{% macro should_store_failures() %}{{ return(false) }}{% endmacro %}

{% macro type_string() %}{{ 'string' if __dialect__ in ['bigquery', 'spark', 'databricks'] else 'text' }}{% endmacro %}
{% macro type_boolean() %}boolean{% endmacro %}
{% macro type_int() %}integer{% endmacro %}
{% macro type_bigint() %}bigint{% endmacro %}
{% macro type_float() %}{{ {'datafusion': 'double', 'bigquery': 'float64'}.get(__dialect__, 'float') }}{% endmacro %}
{% macro type_numeric() %}{{ 'numeric' if __dialect__ == 'bigquery' else 'decimal(28, 6)' }}{% endmacro %}
{% macro type_timestamp() %}timestamp{% endmacro %}

{% macro current_timestamp() %}{{ {'datafusion': 'now()', 'redshift': 'getdate()'}.get(__dialect__, 'current_timestamp') }}{% endmacro %}
{% macro current_timestamp_backcompat() %}cast({{ current_timestamp() }} as timestamp){% endmacro %}
{% macro current_timestamp_in_utc_backcompat() %}{{ current_timestamp_backcompat() }}{% endmacro %}
{% macro snapshot_get_time() %}{{ 'now()' if __dialect__ == 'datafusion' else current_timestamp_backcompat() }}{% endmacro %}
{% macro cast(field, type) %}cast({{ field }} as {{ type }}){% endmacro %}
{% macro concat(fields) %}{{ fields | join(' || ') }}{% endmacro %}
{% macro length(expression) %}length({{ expression }}){% endmacro %}
{% macro replace(field, old_chars, new_chars) %}replace({{ field }}, {{ old_chars }}, {{ new_chars }}){% endmacro %}
{% macro right(string_text, length_expression) %}right({{ string_text }}, {{ length_expression }}){% endmacro %}
{% macro position(substring_text, string_text) %}position({{ substring_text }} in {{ string_text }}){% endmacro %}
{% macro string_literal(value) %}'{{ value }}'{% endmacro %}
{% macro cast_bool_to_text(field) %}cast({{ field }} as {{ type_string() }}){% endmacro %}
{% macro date(year, month, day) %}cast('{{ '%04d-%02d-%02d' | format(year, month, day) }}' as date){% endmacro %}
{% macro except() %}except distinct{% endmacro %}
{% macro intersect() %}intersect distinct{% endmacro %}
{% macro equals(a, b) %}({{ a }} is not distinct from {{ b }}){% endmacro %}
{% macro any_value(expression) %}{{ 'first_value' if __dialect__ == 'datafusion' else 'any_value' }}({{ expression }}){% endmacro %}
{% macro bool_or(expression) %}max({{ expression }}){% endmacro %}

{% macro safe_cast(field, type) -%}
{{ 'cast' if __dialect__ in ['postgres', 'redshift', 'duckdb', 'common'] else 'try_cast' }}({{ field }} as {{ type }})
{%- endmacro %}

{% macro hash(field) -%}
{% if __dialect__ == 'bigquery' %}to_hex({% endif %}md5(cast({{ field }} as {{ type_string() }})){% if __dialect__ == 'bigquery' %}){% endif %}
{%- endmacro %}

{% macro escape_single_quotes(expression) -%}
{{ expression | string | replace("'", "\\'" if __dialect__ in ['bigquery', 'spark', 'databricks'] else "''") }}
{%- endmacro %}

{% macro date_trunc(datepart, date) -%}
{% if __dialect__ == 'bigquery' %}timestamp_trunc(cast({{ date }} as timestamp), {{ datepart }})
{%- else %}date_trunc('{{ datepart }}', {{ date }}){% endif %}
{%- endmacro %}

{% macro dateadd(datepart, interval, from_date_or_timestamp) -%}
{% if __dialect__ == 'datafusion' and datepart != 'quarter' and (interval | string).lstrip('-').isdigit() -%}
({{ from_date_or_timestamp }} + interval '{{ interval }} {{ datepart }}')
{%- else -%}
lakesnap_dateadd('{{ datepart | trim | trim("'") }}', {{ interval }}, {{ from_date_or_timestamp }})
{%- endif %}
{%- endmacro %}

{% macro datediff(first_date, second_date, datepart) -%}
lakesnap_datediff('{{ datepart | trim | trim("'") }}', {{ first_date }}, {{ second_date }})
{%- endmacro %}

{% macro last_day(date, datepart) -%}
cast({{ dateadd('day', -1, dateadd(datepart, 1, date_trunc(datepart, date))) }} as date)
{%- endmacro %}

{% macro split_part(string_text, delimiter_text, part_number) -%}
{{ 'lakesnap_' if __dialect__ == 'bigquery' }}split_part({{ string_text }}, {{ delimiter_text }}, {{ part_number }})
{%- endmacro %}

{% macro listagg(measure, delimiter_text="','", order_by_clause=none, limit_num=none) -%}
{% if limit_num is not none %}{{ exceptions.raise_compiler_error('`listagg` with `limit_num` is not supported') }}{% endif -%}
{{ 'listagg' if __dialect__ in ['snowflake', 'redshift'] else 'string_agg' }}({{ measure }}, {{ delimiter_text }} {{ order_by_clause or '' }})
{%- endmacro %}

{% macro array_construct(inputs=[], data_type=none) %}[{{ inputs | join(', ') }}]{% endmacro %}
