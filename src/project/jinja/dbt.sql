{# The macros that dbt provides, written for DataFusion. A project's macro of the same name replaces one. #}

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
    {{ "try_cast_to_type('" ~ escape_single_quotes(value) ~ "', value_field)" if quote and value is not boolean else value }}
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

{% macro type_string() %}text{% endmacro %}
{% macro type_boolean() %}boolean{% endmacro %}
{% macro type_int() %}integer{% endmacro %}
{% macro type_bigint() %}bigint{% endmacro %}
{% macro type_float() %}double{% endmacro %}
{% macro type_numeric() %}decimal(28, 6){% endmacro %}
{% macro type_timestamp() %}timestamp{% endmacro %}

{% macro current_timestamp() %}now(){% endmacro %}
{% macro snapshot_get_time() %}now(){% endmacro %}
{% macro cast(field, type) %}cast({{ field }} as {{ type }}){% endmacro %}
{% macro safe_cast(field, type) %}try_cast({{ field }} as {{ type }}){% endmacro %}
{% macro concat(fields) %}{{ fields | join(' || ') }}{% endmacro %}
{% macro hash(field) %}md5(cast({{ field }} as text)){% endmacro %}
{% macro length(expression) %}length({{ expression }}){% endmacro %}
{% macro replace(field, old_chars, new_chars) %}replace({{ field }}, {{ old_chars }}, {{ new_chars }}){% endmacro %}
{% macro date_trunc(datepart, date) %}date_trunc('{{ datepart }}', {{ date }}){% endmacro %}
{% macro string_literal(value) %}'{{ value }}'{% endmacro %}
{% macro escape_single_quotes(expression) %}{{ expression | string | replace("'", "''") }}{% endmacro %}

{% macro dateadd(datepart, interval, from_date_or_timestamp) -%}
({{ from_date_or_timestamp }} + interval '{{ interval }} {{ datepart }}')
{%- endmacro %}

{% macro split_part(string_text, delimiter_text, part_number) -%}
split_part({{ string_text }}, {{ delimiter_text }}, {{ part_number }})
{%- endmacro %}
