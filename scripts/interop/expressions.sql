-- One expression a line, over the table `t` of test_dialects.py. A line that starts with `select` or `with` is a query.
-- Each runs in every engine that can read it.

-- Arithmetic
7 / 2
-7 / 2
i / 2
i / j
b / i
1 / 3
1.0 / 3
10.25 / 12
d / 12
d / 7.5
d / e
e / d
i / d
d / i
f / 3
f / i
i / 0
d / 0
f / 0
i / nullif(j, 0)
(d / 3) * 100
(d / 3) / 7
(d / 3) + e
round(d / 3, 2)
round(100.0 * i / 7, 1)
i * 1.0 / 3
i % 3
i % j
i % 0
d % 2
f % 2
mod(i, 3)
mod(d, 0.7)
i // 2
i div 2
div(i, 2)
try_divide(i, j)
i + j
i - b
i * j
i * 1000000000
100000 * 100000
2147483647 + 1
b * b * b * b
9223372036854775807 + i
i + d
d + e
d - e
d * e
d * d * d
d * e * e * e
d * 1.5
d * f
i + f
r + r
r * 2
r * d
r + f
r / r
-i
-d
- -i
+i
19.99 * 100
0.1 + 0.2
1e3
1.5e-3 * 2
i + '1'
d + '1.5'
i + null
null + null
2 ^ 3
2 * 3 ^ 2
-2 ^ 2
1 + 2 * 3 - 4
-2 * 3 + i
abs(i)
abs(d)
abs(f)
sign(i)
sign(d)
sign(f)
power(2, 10)
power(f, 2)
pow(i, 2)
power(d, 2)
sqrt(16)
sqrt(abs(f))
sqrt(f)
exp(1)
ln(10)
ln(f)
log(100)
log10(1000)

-- Rounding
round(1.005, 2)
round(2.5)
round(-2.5)
round(d)
round(d, 1)
round(d, 4)
round(d, -1)
round(e, 2)
round(i)
round(i, -1)
round(f)
round(f, 2)
round(cast(2.5 as double precision))
round(cast(1.005 as double), 2)
round(cast(0.285 as double), 2)
round(r, 1)
trunc(d)
trunc(d, 1)
trunc(f)
trunc(i)
floor(d)
floor(f)
floor(i)
floor(i / 2)
ceil(d)
ceil(f)
ceiling(e)
ceil(i)

-- Casts
cast(2.7 as int)
cast(2.5 as int)
cast(-2.5 as integer)
cast(19.99 * 100 as int)
cast(d as int)
cast(f as int)
cast(f as bigint)
cast(cast(2.5 as float8) as int)
cast(cast(3.5 as double) as int)
cast(cast(2.5 as double) as int)
cast(b as int)
cast(i as smallint)
cast(1234567.89 as float)
cast(1234567.89 as real)
cast(d as float)
cast(e as double precision)
cast(e as double)
cast(i as float)
cast(f as decimal(10, 2))
cast(f as decimal(20, 10))
cast(r as decimal(12, 6))
cast(e as decimal(10, 2))
cast(d as decimal(3, 2))
cast(d as decimal)
cast(e as numeric)
cast(f as numeric)
cast(i as numeric)
cast(i as numeric) / 7
cast(n as numeric)
cast(n as numeric) * d
cast(n as numeric) / 3
cast(n as decimal(10, 1))
cast(n as int)
cast(n as bigint)
cast(n as float8)
cast(n as double)
cast(s as int)
cast(' 12 ' as int)
cast('' as int)
cast('1e2' as int)
cast('+5' as int)
cast('0x1F' as int)
cast('1_000' as int)
cast('NaN' as double precision)
cast('inf' as double)
try_cast(s as int)
try_cast(n as int)
try_cast(n as decimal(4, 1))
try_cast(n as double)
try_cast(s as date)
try_cast(w as date)
try_cast(w as timestamp)
try_cast(b as smallint)
try_cast(y as boolean)
try_cast('2026-02-30' as date)
try_cast('2026' as date)
try_cast('' as date)
try_cast('1.5d' as double)
try_cast('1,000' as int)
cast(y as boolean)
cast('on' as boolean)
cast('TRUE' as boolean)
cast(i as boolean)
cast(o as int)
cast(o as text)
cast(o as string)
cast(i as text)
cast(i as string)
cast(d as text)
cast(d as string)
cast(e as varchar)
cast(d * e as text)
cast(d * e as string)
cast(d + 1 as text)
cast(d / 3 as text)
cast(d / 3 as string)
cast(round(d, 1) as text)
cast(round(d, 4) as text)
cast(round(d, 4) as string)
cast(coalesce(d, 0) as text)
cast(coalesce(d, 0) as string)
cast(0.5 as text)
cast(1.50 as string)
cast(f as text)
cast(f as string)
cast(r as text)
cast(r as string)
cast(f * 1e15 as text)
cast(f * 1e15 as string)
cast(f / 1000000 as text)
cast(f / 1000000 as string)
cast(f * 10000000 as text)
cast(f * 10000000 as string)
cast(cast(100 as float8) as text)
cast(s as varchar(3))
cast(dt as text)
cast(dt as string)
cast(ts as text)
cast(ts as varchar)
cast(ts as string)
cast(tz as text)
cast(tz as string)
cast(null as text)
cast(ts as date)
cast(tz as date)
cast(dt as timestamp)
cast(ts as timestamptz)
cast(tz as timestamp)
cast(tz as timestamp_ntz)
cast(tz as bigint)
cast(i as timestamp)
cast(w as date)
cast(w as timestamp)
cast(w as timestamptz)
cast(w as timestamp_ntz)
cast('2026-1-4' as date)
cast('2026/01/04' as date)
cast('20260104' as date)
cast('01/04/2026' as date)
cast('2026-01-04 08:30' as timestamp)
cast('2026-01-04 08:30:15.1234567' as timestamp)
cast('2026-01-04 23:30:00-05' as date)
cast('9999-12-31' as timestamp)
date '2026-01-04'
timestamp '2026-01-04 08:30:15'
i::text
ts::date
n::numeric(8, 2)
cast('A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11' as uuid)::text
int(d)
double(d)
string(ts)
bigint(f)
boolean(i)
date(ts)
date(w)
md5(cast(ts as text))
md5(cast(ts as string))
md5(cast(coalesce(cast(i as text), '_null_') || '-' || coalesce(cast(ts as text), '_null_') as text))

-- Conditions
coalesce(i, 0)
coalesce(i, j, 5)
coalesce(d, 0)
coalesce(d, e)
coalesce(d, f)
coalesce(f, 0)
coalesce(r, d)
coalesce(i, 0.5)
coalesce(i, 0) / 2
coalesce(s, 'none')
coalesce(i, '0')
coalesce(ts, '1970-01-01')
coalesce(tz, '1970-01-01')
coalesce(dt, '9999-12-31')
coalesce(dt, ts)
coalesce(ts, tz)
coalesce(o, false)
coalesce(o, 'false')
coalesce(null, null)
coalesce(i, 1 / (j - j))
coalesce(n, i)
ifnull(i, -1)
nvl(s, 'x')
nvl2(s, 1, 2)
zeroifnull(d)
nullifzero(j)
nullif(j, 0)
nullif(s, '')
nullif(d, 10.25)
nullif(i, 7.0)
if(o, 'yes', 'no')
if(i > 0, i, d)
if(j = 0, null, i / j)
case when i > 0 then 'plus' when i < 0 then 'minus' end
case i when 7 then 'seven' when null then 'null' else 'other' end
case when o then 1 else 2.5 end
case when o then d else f end
case when o then '2020-01-01' else dt end
case when o then 1 else 0 end / 2
case when j = 0 then 0 else i / j end
decode(i, 7, 'seven', null, 'null', 'other')
greatest(1, null)
greatest(i, j)
greatest(i, d, f)
greatest(ts, '2026-01-01')
greatest(dt, ts)
greatest(s, 'b')
least(i, j, 0)
least(d, e)
i = '7'
i > '10'
d = '10.25'
d = 10.25
d > f
d = f
r = 0.1
r > d
i = 7.0
i = n
dt = '2026-01-04'
dt < '2026-01-04 10:00:00'
ts > '2026-01-04'
ts > dt
ts = tz
o = 'true'
o = 1
s < 'b'
i between 1 and 10
i not between j and 7.5
ts between '2026-01-01' and '2026-02-01'
i in (7, 2)
i in (7, null)
i not in (7, null)
i in ('7', '0')
dt in ('2026-01-04', '2024-02-29')
i = any(array[7, 2])
i is distinct from j
i is not distinct from null
o is distinct from true and i > 0
o is not distinct from false or i > 0 and j > 0
i <=> j
equal_null(i, j)
isnull(i)
isnotnull(s)
o is true
o is not false
not o
not i > 0
o and null
o or null
i is null = o

-- Text
'a' || null
s || '-' || i
s || d
s || dt
s || ts
s || f
s || o
'a' || 1 + 2
concat('a', null)
concat(s, '-', i)
concat(s, ts, d)
concat(s, o)
concat_ws('-', s, null, i)
concat_ws(null, s, s)
concat_ws('-', null, null)
'it''s'
'a\nb'
'a\\d'
'a\d\%'
'\u00e9'
E'a\tb'
$$a\b$$
r'a\d'
"no column"
upper(s)
lower(s)
upper(u)
lower(u)
ucase(s)
lcase(s)
initcap(s)
initcap('hello wORLD-foo_bar o''neil 2nd')
length(s)
length(u)
len(s)
char_length(u)
length(i)
reverse(s)
repeat(s, 2)
repeat(s, j)
ascii(s)
chr(65)
char(66)
trim(s)
trim(u)
ltrim(s)
rtrim(s)
btrim(s)
btrim(s, ' a')
trim(s, 'a ')
ltrim(s, 'a ')
rtrim(s, 'c ')
trim(both 'a' from s)
trim(leading 'a' from s)
trim(trailing 'c' from s)
trim(leading from s)
lpad(s, 8, '*')
lpad(s, 2, '*')
lpad(s, 8, 'xy')
lpad(s, 8)
lpad(s, j, '0')
lpad(s, 8, '')
rpad(s, 8, '.')
rpad(s, 8)
replace(s, '-', '')
replace(s, '', 'x')
replace(s, 'a', null)
replace(s, '-')
translate(s, 'ab-', 'X')
left(s, 2)
left(s, -2)
left(s, j)
right(s, 2)
right(s, -2)
right(u, j)
substr(s, 2)
substr(s, 0)
substr(s, -2)
substr(s, -20)
substr(s, 2, 3)
substr(s, 0, 3)
substr(s, -3, 2)
substr(s, -7, 4)
substr(s, 3, -1)
substr(s, 20, 2)
substr(s, i, j)
substr(u, 2, 3)
substring(s from 2 for 2)
substring(s from 3)
substring(s, j)
split_part(s, '-', 1)
split_part(s, '-', 2)
split_part(s, '-', 9)
split_part(s, '-', -1)
split_part(s, '-', 0)
split_part(s, '', 1)
substring_index(s, '-', 2)
substring_index(s, '-', -1)
position('b' in s)
position('' in s)
strpos(s, 'c')
instr(u, 'e')
locate('b', s)
contains(s, 'b')
starts_with(s, 'a')
ends_with(s, 'c')
startswith(s, 'a')
endswith(s, '')
s like 'a%'
s like '_-_-_'
s not like '%b%'
s like '%\_%'
s like '%!_%' escape '!'
s like '%\\%'
s ilike 'A%'
s not ilike '%C'
u ilike '%É%'
s like any ('a%', '%c')
md5(s)
sha256(s)
sha2(s, 256)
sha2(s, 512)

-- Regular expressions
regexp_replace('a-b-c', '-', '')
regexp_replace(s, '[a-c]', 'x')
regexp_replace(s, '-', '', 'g')
regexp_replace(s, 'A', 'x', 'i')
regexp_replace(s, 'A', 'x', 'gi')
regexp_replace(s, '(a)-(b)', '\2\1')
regexp_replace(s, '(a)-(b)', '$2$1')
regexp_replace(s, 'b*', 'X')
regexp_replace(s, 'b*', 'X', 'g')
regexp_replace(s, 'a|a-b', 'X')
regexp_replace(s, '^\s+|\s+$', '', 'g')
regexp_replace(s, '\\s+', '_')
regexp_replace(n, '[^0-9]', '', 'g')
regexp_replace(n, '[^0-9]', '')
regexp_replace(u, '\w', '.', 'g')
regexp_replace(u, '\\w', '.')
regexp_replace(u, '[[:alpha:]]', '.', 'g')
regexp_replace(s, '.*?-', '')
regexp_replace(s, 'a', '$')
regexp_replace(s, null, '')
regexp_extract(s, '[a-z]-([a-z])')
regexp_extract(s, '([a-z])-([a-z])', 2)
regexp_extract(s, '(x)?a', 1)
regexp_extract(n, '\d+')
regexp_extract(n, '(\\d+)')
regexp_substr(s, '[a-z]-')
s ~ 'a'
s ~ '^a.*c$'
s !~ 'b'
s ~* 'A'
n ~ '^\d+$'
s rlike 'b'
n rlike '^\\d+$'
s regexp '[\\-_]'
regexp_like(s, 'b')
regexp_matches(s, 'b')
regexp_full_match(s, 'a.*')

-- Times
dt + 1
1 + dt
dt - j
dt - date '2024-01-01'
dt - '2024-01-01'
dt + interval '5 hours'
dt + interval '1 day'
dt + interval '1 month'
dt - interval '1 year'
dt + interval 1 day
dt + interval '2' hour
dt + interval '1' month
dt + interval 2 weeks
dt + interval (j) day
dt + j * interval '1 day'
cast(dt + interval '1 day' as text)
cast(dt + interval '1 day' as string)
ts + interval '1 month 2 days 3 hours'
ts - interval '90 minutes'
ts + interval '1.5 seconds'
ts + interval '1.5 days'
ts + interval '-1 day'
ts + interval '1 week'
ts + '1 day'
ts + '1 day'::interval
tz + interval '1 year'
interval '1 day' + ts
ts + interval '1 hour' * i
ts - tz > interval '36 hours'
ts - timestamp '2026-01-03 00:00:00' > interval '30 hours'
extract(day from ts - timestamp '2024-01-01 00:00:00')
extract(hour from ts - timestamp '2024-01-01 00:00:00')
extract(epoch from ts - timestamp '2024-01-01 00:00:00')
date_part('day', ts - timestamp '2024-01-01 00:00:00')
date_add(dt, 3)
date_add(ts, interval 1 day)
date_add(dt, interval 1 month)
date_sub(dt, 3)
add_months(dt, 1)
add_months(ts, -12)
dateadd(day, 1, ts)
dateadd(month, j, tz)
dateadd(hour, 5, dt)
dateadd(day, 1, dt)
timestampadd(quarter, 1, tz)
datediff(dt, date '2024-01-01')
datediff(tz, '2024-01-01')
date_diff(dt, ts)
datediff(day, dt, tz)
datediff(month, date '2024-01-31', tz)
datediff(year, date '2024-03-01', tz)
timestampdiff(hour, tz, timestamp '2026-01-05 00:00:00')
timestampdiff(week, tz, timestamp '2026-01-05 00:00:00')
timestampdiff(quarter, tz, timestamp '2026-03-31 23:59:59')
datediff('day', dt, ts)
datediff('month', date '2024-01-31', dt)
date_diff('year', date '2024-12-31', ts)
date_diff('quarter', date '2024-12-31', dt)
date_diff('week', date '2026-01-01', dt)
date_diff('hour', timestamp '2026-01-04 07:59:00', ts)
date_diff('minute', ts, tz)
date_diff('second', ts, tz)
date_trunc('year', ts)
date_trunc('quarter', ts)
date_trunc('month', tz)
date_trunc('week', ts)
date_trunc('day', ts)
date_trunc('hour', ts)
date_trunc('minute', tz)
date_trunc('second', ts)
date_trunc('month', dt)
cast(date_trunc('month', dt) as text)
cast(date_trunc('month', dt) as string)
cast(date_trunc('month', ts) as text)
date_trunc('MM', ts)
trunc(dt, 'month')
trunc(dt, 'YYYY')
last_day(dt)
last_day(ts)
extract(year from ts)
extract(year from dt) / 10
extract(quarter from dt)
extract(month from tz)
extract(week from dt)
extract(isoyear from dt)
extract(day from ts)
extract(dow from dt)
extract(dayofweek from dt)
extract(isodow from dt)
extract(doy from dt)
extract(hour from ts)
extract(minute from ts)
extract(second from ts)
extract(millisecond from ts)
extract(epoch from ts)
extract(epoch from dt)
date_part('year', dt)
date_part('second', ts)
date_part('dow', ts)
date_part('epoch', tz)
year(dt)
quarter(dt)
month(ts)
day(ts)
dayofmonth(dt)
dayofweek(dt)
dayofyear(dt)
week(dt)
weekofyear(dt)
hour(ts)
minute(ts)
second(ts)
epoch(ts)
epoch_ms(b)
unix_timestamp(tz)
unix_seconds(tz)
unix_millis(tz)
unix_micros(tz)
timestamp_seconds(i)
timestamp_millis(b)
timestamp_micros(b)
from_unixtime(i)
from_unixtime(i, 'yyyy-MM')
to_timestamp(i)
to_timestamp(f)
to_timestamp(w)
to_date(w)
to_date(ts)
timestamp(w)
make_date(2024, 2, 29)
make_date(2026, 2, 29)
to_char(dt, 'YYYY-MM')
to_char(ts, 'YYYY-MM-DD HH24:MI:SS')
to_char(ts, 'yyyymmdd')
to_char(ts, 'HH12:MI AM')
to_char(ts, 'HH:MI:SS.MS')
to_char(ts, 'SS.US')
to_char(dt, 'Mon DD, YYYY')
to_char(dt, 'MON')
to_char(dt, 'Month')
to_char(dt, 'FMMonth FMDD')
to_char(dt, 'Dy')
to_char(dt, 'FMDay')
to_char(dt, 'IYYY-IW')
to_char(dt, 'YYYY"-Q"Q')
to_char(dt, 'DDD')
to_char(dt, 'D')
date_format(dt, 'yyyy-MM')
date_format(ts, 'yyyy-MM-dd HH:mm:ss')
date_format(tz, 'yyyyMMdd')
date_format(ts, 'h:mm a')
date_format(ts, 'MMM d, yy')
date_format(ts, 'EEEE MMMM')
date_format(ts, 'E')
date_format(ts, 'ss.SSS')
date_format(ts, "yyyy-MM-dd'T'HH")
date_format(ts, 'YYYY')
strftime(ts, '%Y-%m-%d %H:%M:%S')
strftime(dt, '%b %-d, %y')
strftime(ts, '%A %j %U %V %u %w')
strftime(ts, '%I %p %S.%f')
to_date('04/01/2026', 'DD/MM/YYYY')
to_date('04/01/2026', 'dd/MM/yyyy')
to_date('4/1/2026', 'dd/MM/yyyy')
to_date('4/1/2026', 'd/M/yyyy')
to_date('20260104', 'YYYYMMDD')
to_date('20260104', 'yyyyMMdd')
to_date('2026-03', 'YYYY-MM')
to_date('31/02/2026', 'DD/MM/YYYY')
to_date('04 Jan 2026', 'DD Mon YYYY')
to_date('04/01/26', 'DD/MM/YY')
to_timestamp('2026-01-04 20:30', 'YYYY-MM-DD HH24:MI')
to_timestamp('2026-01-04 08:30 PM', 'YYYY-MM-DD HH12:MI PM')
to_timestamp('2026-01-04 20:30', 'yyyy-MM-dd HH:mm')
strptime('04/01/2026', '%d/%m/%Y')
strptime('2026-01-04 12:05 AM', '%Y-%m-%d %I:%M %p')
tz at time zone 'America/New_York'
ts at time zone 'Europe/Paris'
ts at time zone 'UTC' at time zone 'Asia/Kolkata'
timestamp '2026-10-25 02:30:00' at time zone 'Europe/Paris'
timestamp '2026-03-29 02:30:00' at time zone 'Europe/Paris'
ts at time zone 'EST'
timezone('Asia/Tokyo', tz)
from_utc_timestamp(tz, 'America/New_York')
to_utc_timestamp(tz, 'Europe/Paris')
to_utc_timestamp('2026-10-25 02:30:00', 'Europe/Paris')
to_utc_timestamp('2026-03-29 02:30:00', 'Europe/Paris')
convert_timezone('UTC', 'Asia/Tokyo', ts)
current_date > dt
current_timestamp > tz
now() > ts

-- Lists, structs and JSON
l[0]
l[1]
l[2]
l[-1]
l[9]
element_at(l, 1)
element_at(l, -1)
array_length(l)
array_length(l, 1)
cardinality(l)
len(l)
size(l)
array_size(l)
array_remove(l, null)
array_to_string(l, ',')
array_join(l, ',')
array_sort(l)
sort_array(l)
array[1, 2.5]
array(i, j)
[s, 'x']
(string_to_array(s, '-'))[2]
string_to_array(s, '-')
string_split(s, '-')
split(s, '-')
split(s, '-')[0]
split(s, '[-_]')
st.a
st.b || 'x'
st['a']
js::json ->> 'a'
js::json ->> 'n'
js::json ->> 'o'
js::jsonb ->> 'o'
js::json -> 'o' ->> 'k'
js::json -> 'l' ->> 1
js::json ->> 'missing'
js::json ->> 'z'
js::json ->> 'a' = 'x'
(js::json -> 'z') is null
(js::json ->> 'n')::numeric(5, 2)
(js::jsonb -> 'n')::float8
js::jsonb::text
js::json #>> '{o,k}'
js ->> 'a'
js ->> '$.o.k'
json_extract_string(js, '$.l[0]')
json_extract_path_text(js::json, 'o', 'k')
get_json_object(js, '$.a')
get_json_object(js, '$.n')
get_json_object(js, '$.o')
get_json_object(js, '$.z')
get_json_object(js, '$.l[1]')
get_json_object(s, '$.a')

-- Windows
row_number() over (order by i, id)
row_number() over (order by i desc, id)
row_number() over (order by i desc nulls last, id nulls last)
row_number() over (order by ts nulls first, id nulls first)
row_number() over (partition by o order by s desc, id)
row_number() over (order by id) / 2
rank() over (order by o)
dense_rank() over (order by o desc)
ntile(2) over (order by id)
percent_rank() over (order by o)
cume_dist() over (order by o)
lag(i) over (order by id)
lag(i, 2) over (order by id)
lag(i, 1, 0) over (order by id)
lead(ts) over (order by id)
lead(dt, 1, '9999-12-31') over (order by id)
lag(i) ignore nulls over (order by id)
lag(i, 1, 0) ignore nulls over (order by id)
first_value(s) over (order by id desc)
last_value(i) over (order by id)
last_value(i) over (order by id rows between unbounded preceding and unbounded following)
last_value(i ignore nulls) over (order by id)
nth_value(i, 2) over (order by id)
sum(i) over ()
sum(d) over (order by o)
sum(i) over (order by id rows between 1 preceding and current row)
avg(i) over (partition by o)
count(*) over (partition by o)
max(s) over ()
i / sum(i) over ()

-- Aggregates
select count(*), count(i), count(distinct o) from t
select count(*) filter (where i > 0) from t
select count_if(o) from t
select count_if(i > 1000000) from t
select sum(i), sum(b), sum(d), sum(f) from t
select sum(r) from t
select sum(i) / count(*) from t
select sum(b) / count(*) from t
select sum(case when o then 1 else 0 end) / count(*) from t
select sum(d) / sum(e) from t
select sum(distinct j) from t
select sum(i) filter (where o) from t
select sum(9223372036854775807) from t
select sum(i), avg(d), min(s), count(i) from t where false
select avg(i) from t
select avg(b) from t
select avg(d) from t
select avg(e) from t
select avg(f) from t
select avg(distinct j) from t
select round(avg(d), 2) from t
select min(i), max(d), min(ts), max(dt), max(s), min(u) from t
select bool_or(o), bool_and(o) from t
select any_value(i) from t where id = 1
select string_agg(s, ',' order by id) from t
select string_agg(distinct y, ',' order by y) from t
select string_agg(s, ',') from t where false
select array_agg(i order by id) from t
select array_agg(i order by i desc) from t
select array_agg(i) from t where id > 4 and i is null
select sort_array(collect_set(i % 2)) from t
select collect_list(i) from t where id = 1
select o, count(*) from t group by 1
select o, sum(i) from t group by o having sum(i) > 0
select i % 2 as k, count(*) from t group by k
select i % 2 as k, count(*) from t group by i % 2
select id % 2 as id, count(*) from t group by id
select date_trunc('year', ts) as p, count(*) from t group by all
select o, j, count(*) from t group by rollup (o, j)
select o, count(*) as c from t group by o having c > 1

-- Clauses
select id, 1 / j from t where id < 3
select id from t order by i limit 2
select id from t order by i desc limit 2
select id from t order by ts desc nulls last limit 2 offset 1
select distinct o from t
select distinct on (1) o, id from t order by 1, 2 desc
select distinct on (o) o, id from t order by o, i desc
select count(*) from (select distinct on (1) o, id from t) as x
select id from t qualify row_number() over (partition by o order by i desc, id) = 1
select id, row_number() over (partition by o order by id) as k from t qualify k = 1
select id % 2 as id from t qualify row_number() over (partition by id order by i) = 1
select i + 1 as k, k * 2 as m from t
select i + 1 as i, i * 2 as m from t
select i + 1 as k from t where k > 2
select id, id, i + 1, i + 1 from t
select * exclude (l, st, r) from t
select * except (l, st, r) from t
select i from t union select j from t
select i from t union all select d from t
select d from t union all select f from t
select 0.5 union all select f from t
select dt from t union all select ts from t
select dt from t union all select '2020-01-01'
select x / 2 from (select null as x union all select 7 union all select 1.5) as y
select x / 2 from (select 7 as x) as y
select i from t except select j from t
select i from t intersect select j from t
select o from t except all select true
select a.id, b.id from t as a join t as b on a.i = b.j
select a.id, b.id from t as a left join t as b on a.dt = cast(b.ts as date) and b.o
select a.id, b.id from t as a full join t as b on a.d = b.i
select id, a.i from t as a join t as b using (id)
select id from t where i in (select j from t)
select id from t where i not in (select j from t)
select id from t where i not in (select j from t where j is not null)
select id, i in (select j from t) from t
select id, case when i not in (select j from t where j > 0) then 'new' end from t
select id, exists (select 1 from t as b where b.j = a.i) from t as a
select id from t as a where exists (select 1 from t as b where b.j = a.i + 0)
select id, (select max(d) from t) - d from t
select id, (select count(*) from t as b where b.o = a.o) from t as a
with recursive c(k) as (select 1 union all select k + 1 from c where k < 4) select k from c
with x as (select id, d / 3 as q from t) select cast(sum(q) as int), max(q) from x
select k, v from (values (1, 'a'), (2, null)) as x(k, v)
select k / 2 from (values (1), (2.5)) as x(k)
