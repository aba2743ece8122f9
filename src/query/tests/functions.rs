use std::collections::BTreeSet;

use super::super::function::Function;
use super::expressions::check;
use super::{joined, pages, rows, store};

#[test]
fn an_undefined_argument_is_no_answer() {
    check(
        r#"
        [ARRAY_CONTAINS([{a: 1}], {}, true), ARRAY_CONTAINS([{a: 1}], {a: 1, b: null}, true), ARRAY_CONTAINS([1, {b: [2], c: 0, a: 1}], {a: 1, b: [2]}, true)] => [true,false,true]
        [NOT ARRAY_CONTAINS([1], c.missing), ARRAY_CONTAINS([], c.missing), ARRAY_CONTAINS([{}], c.missing, true)] => []
        [ARRAY_CONTAINS_ANY([1], c.missing, 2), ARRAY_CONTAINS_ALL([1], 1, c.missing), CONTAINS_ANY_CS('a', 'b', 1)] => []
        [ARRAY_CONTAINS_ANY([1], c.missing, 1), ARRAY_CONTAINS_ALL([1], c.missing, 2), ARRAY_CONTAINS([1], 1, c.missing)] => [true,false,true]
        "#,
    );
    for function in Function::all().filter(|function| *function.arity.start() > 0 && !function.name.starts_with("IS_"))
    {
        for defined in ["1", "'dd'", "[1]", "{}", "'2027-01-02'"] {
            for missing in 0..*function.arity.start() {
                let arguments =
                    (0..*function.arity.start()).map(|index| if index == missing { "c.no" } else { defined });
                check(&format!("{}({}) => undefined", function.name, arguments.collect::<Vec<_>>().join(", ")));
            }
        }
    }
}

#[test]
fn the_manual_lists_every_function() {
    let words: BTreeSet<_> = include_str!("../../../docs/functions.md").split(['`', '(']).collect();
    let missing: Vec<_> = Function::all().map(|function| function.name).filter(|name| !words.contains(name)).collect();
    assert_eq!(missing, [""; 0]);
}

#[test]
fn bitwise_operators_work_on_32_bits() {
    check(
        r#"
        [12 & 10, 12 | 10, 12 ^ 10, ~5, 3 << 2, -8 >> 1, -1 >>> 28] => [8,14,6,-6,12,-4,15]
        [1 << 31, 1 << 33, 4294967297 | 0, -2.9 | 0, 4294967298.5 | 0, c.huge | 0] => [-2147483648,2,1,-2,2,0]
        [1 | 2 ^ 3 & 5, 1 + 1 << 2, 5 & 4 = 4] => [3,8,true]
        [1 & '1', true | false, ~null, c.missing ^ 1] => []
        "#,
    );
}

#[test]
fn numbers() {
    check(
        r#"
        [SIGN(-0.1), SIGN(0), TRUNC(-7.9), SQUARE(1.5), SQRT(49), POWER(3, 40), POWER(4, -0.5)] => [-1,0,-7,2.25,7,12157665459056928801,0.5]
        [EXP(0), LOG(1), LOG(1024, 2), LOG10(0.001), DEGREES(PI()), RADIANS(180) = PI()] => [1,0,10,-3,180,true]
        [SIN(0), COS(0), TAN(0), ROUND(COT(PI() / 4)), ASIN(1) * 2 / PI(), ACOS(1), ATAN(1) * 4 / PI(), ATN2(1, 0) * 2 / PI()] => [0,1,0,1,1,0,1,1]
        [NumberBin(17, 5), NumberBin(-17, 5), NumberBin(17, -5), NumberBin(2.7), NumberBin(c.big, 2), NumberBin(1.3, 0.25)] => [15,-20,20,2,9007199254740992,1.25]
        [IntAdd(c.big, 2), IntSub(1, 3), IntMul(-4, 3), IntDiv(-7, 2), IntMod(-7, 2)] => [9007199254740995,-2,-12,-3,-1]
        [IntBitAnd(6, 3), IntBitOr(6, 3), IntBitXor(6, 3), IntBitNot(6), IntBitLeftShift(1, 40), IntBitRightShift(-8, 2)] => [2,7,5,-7,1099511627776,-2]
        [SQRT(-1), LOG(0), LOG(2, 0), LOG(2, 1), ASIN(2), COT(0), NumberBin(1, 0), POWER(10, 400)] => []
        [IntAdd(1, 0.5), IntDiv(1, 0), IntAdd(9223372036854775807, 1), IntBitLeftShift(1, 64), IntBitRightShift(1, -1)] => []
        "#,
    );
}

#[test]
fn strings() {
    check(
        r#"
        [INDEX_OF('éaéa', 'a'), INDEX_OF('éaéa', 'a', 2), INDEX_OF('a', 'a', 5), LastIndexOf('éaéa', 'éa'), LastIndexOf('éaéa', 'éa', 2)] => [1,3,-1,2,0]
        [LEFT(c.name, 2), RIGHT(c.name, 2), RIGHT(c.name, 9), LEFT(c.name, -1), REVERSE(c.name)] => ["Zo","oë","Zoë","","ëoZ"]
        [TRIM(' \ta '), LTRIM(' a '), RTRIM(' a '), TRIM('xyaxy', 'yx'), LTRIM('ééa', 'é'), RTRIM('a ', '')] => ["a","a "," a","a","a","a "]
        [REPLACE('a.b.c', '.', '"'), REPLICATE('ab', 2), REPLICATE('', 1e30), LENGTH(REPLICATE('é', 10000))] => ["a\"b\"c","abab","",10000]
        [StringJoin(['a', '\n'], '+'), StringJoin([], '+'), StringSplit('a,,b', ','), StringSplit('ab', '')] => ["a+\n","",["a","","b"],["ab"]]
        [CONTAINS_ALL_CI(c.name, 'z', 'Ë'), CONTAINS_ALL_CS(c.name, 'Z', 'Ë'), CONTAINS_ANY_CI(c.name, 'x', 'O'), CONTAINS_ANY_CS(c.name, 'x', 'O')] => [true,false,true,false]
        [REPLACE('a', '', 'b'), REPLICATE('ab', 5001), REPLICATE('a', -1), StringJoin([1], ''), TRIM('a', 1)] => []
        "#,
    );
}

#[test]
fn conversions() {
    check(
        r#"
        [ToString(c.one), ToString(null), ToString('a'), ToString({a: ['b']}), ToString(NaN), ToString(-1e999)] => ["1","null","a","{\"a\":[\"b\"]}","NaN","-Infinity"]
        [StringToArray(' [1, 2] '), StringToObject('{"a": 1.0}'), StringToNumber('1e3 '), StringToBoolean('false'), StringToNull('null')] => [[1,2],{"a":1.0},1e3,false,null]
        [StringToArray('{}'), StringToObject('{a: 1}'), StringToNumber('0x1'), StringToBoolean('True'), StringToNull(''), NaN] => []
        [IIF(c.one = 1, 'y', 'n'), IIF(1, 'y', 'n'), IIF(c.missing, 'y', 'n'), 1 + IIF(true, 1, 2) * 3] => ["y","n","n",4]
        "#,
    );
}

#[test]
fn arrays_sets_and_objects() {
    check(
        r#"
        [ARRAY_CONCAT([1], [], [[2]]), ARRAY_SLICE([1, 2, 3], 1), ARRAY_SLICE([1, 2, 3], -2, 1), ARRAY_SLICE([1], -5), ARRAY_SLICE([1], 0, -1)] => [[1,[2]],[2,3],[2],[1],[]]
        [ARRAY_CONTAINS_ALL(@list, 'a', 1.0), ARRAY_CONTAINS_ALL(@list, 1, 2), ARRAY_CONTAINS_ANY(@list, 2, {b: 1}), ARRAY_CONTAINS_ANY(@list)] => [true,false,true,false]
        [ARRAY_SUM([1, c.big]), ARRAY_AVG([1, 2]), ARRAY_MIN([2, 'a', false]), ARRAY_MAX([2, 'a']), ARRAY_MEDIAN([9, 1, 2]), ARRAY_MEDIAN([9, 1, 4, 2])] => [9007199254740994,1.5,false,"a",2,3]
        [SetUnion([2, 1, 2], [1.0, 3]), SetIntersect([1, 2, 3], [3, 1, 3]), SetDifference([1, 2, 1], [2]), SetEqual([1, {}], [{}, 1, 1]), SetEqual([1], [])] => [[2,1,3],[3,1],[1],true,false]
        [CHOOSE(2, 'a', 'b'), CHOOSE(1, 'a', undefined)] => ["b","a"]
        [ObjectToArray(c['a b']), ObjectToArray({a: 1}, 'x', '"')] => [[{"k":"value","v":1E5},{"k":"n","v":2}],[{"x":"a","\"":1}]]
        [ARRAY_CONCAT([], 1), ARRAY_SLICE([1], 0.5), ARRAY_SUM(['1']), ARRAY_AVG([]), ARRAY_MEDIAN([]), CHOOSE(0, 1), CHOOSE(2, 1), ObjectToArray([])] => []
        "#,
    );
}

#[test]
fn dates() {
    check(
        r#"
        [GetCurrentDateTime(), GetCurrentTicks(), NOW() = GetCurrentDateTimeStatic()] => ["2023-11-14T22:13:20.1230000Z",17000000001230000,true]
        [NOW('dd', 17), AGO('HOUR', 23)] => ["2023-12-01T22:13:20.1230000Z","2023-11-13T23:13:20.1230000Z"]
        [DateTimeAdd('mm', 1, '2028-01-31'), DateTimeAdd('yy', -1, '2028-02-29Z')] => ["2028-02-29T00:00:00.0000000Z","2027-02-28T00:00:00.0000000Z"]
        DateTimeAdd('ns', 250, '2026-03-04T05:06:07+02:00') => "2026-03-04T03:06:07.0000002Z"
        [DateTimeDiff('hh', '2026-03-04T05:00:00Z', '2026-03-05T07:00:00Z'), DateTimeDiff('yy', '2026-12-31', '2027-01-01'), DateTimeDiff('dd', '1970-01-01', '1969-12-31 23:59:59')] => [26,1,-1]
        [DateTimeBin('2026-03-04T05:16:07Z', 'mi', 15), DateTimeBin('1969-05-20', 'mm', 3)] => ["2026-03-04T05:15:00.0000000Z","1969-04-01T00:00:00.0000000Z"]
        DateTimeBin('2026-03-04T05:00:00', 'dd', 1, '2030-01-01T06:00:00') => "2026-03-03T06:00:00.0000000Z"
        [DateTimePart('mcs', '2026-03-04T05:06:07.25'), DateTimePart('n', '2026-03-04T05:06:07'), YEAR('2026-03-04'), MONTH('2026-03-04'), DAY('2026-03-04')] => [250000,6,2026,3,4]
        [DateTimeFromParts(9, 1, 2), DateTimeFromParts(9999, 12, 31, 23, 59, 59, 9999999)] => ["0009-01-02T00:00:00.0000000Z","9999-12-31T23:59:59.9999999Z"]
        [DateTimeToTimestamp('1969-12-31T23:59:59.9995'), DateTimeToTicks('1970-01-01T00:00:01')] => [-1,10000000]
        [TimestampToDateTime(1777622400 * 1000), TicksToDateTime(-1)] => ["2026-05-01T08:00:00.0000000Z","1969-12-31T23:59:59.9999999Z"]
        DateTimeFormat('2026-03-04T15:06:07.05', 'd/M/yy \\a\\t h:mm tt, HH:mm:ss.fff|FFF yyyy') => "4/3/26 at 3:06 PM, 15:06:07.050|05 2026"
        [DateTimeAdd('week', 1, '2026-03-04'), DateTimeAdd('dd', 0.5, '2026-03-04'), DateTimeAdd('yy', -2026, '2026-03-04'), DateTimeAdd('dd', 9223372036854775807, '2026-03-04')] => []
        [DAY('2026-02-30'), DAY('soon'), DAY('2026-03-04T05:00[Asia/Tokyo]'), DateTimeFromParts(2026, 13, 1), DateTimeBin('2026-03-04', 'dd', 0), TimestampToDateTime(1e18), DateTimeFormat('2026-03-04', 'MMM')] => []
        [IS_DATETIME('2016-12-31T23:59:60Z'), IS_DATETIME('0000-01-01'), IS_DATETIME(1)] => [false,false,false]
        "#,
    );
}

#[test]
fn regular_expressions() {
    check(
        r#"
        [RegexMatch(c.name, '^Z.ë$'), RegexMatch(c.name, '^z'), RegexMatch(c.name, 'Ë', 'i'), RegexMatch('my name', @name)] => [true,false,true,true]
        [RegexMatch('a\nb', '^b'), RegexMatch('a\nb', '^b', 'm'), RegexMatch('a\nb', 'a . b', 'sx'), RegexMatch('user_1', '^\\w{3,30}$')] => [false,true,true,true]
        [RegexMatch('A', c.id), RegexMatch('A', c.id, LOWER('I')), RegexMatch(REPLICATE('a', 5000), '^(a+)+b')] => [false,true,false]
        [RegexMatch(1, '1'), RegexMatch('a', 1), RegexMatch('a', c.id || '('), RegexMatch('a', 'a', c.id)] => []
        "#,
    );
}

#[test]
fn random_numbers_differ_by_row_call_and_query_but_not_by_page() {
    let items = store([r#"{"a":[0,0,0]}"#; 4]);
    let text = "SELECT VALUE r FROM c JOIN x IN c.a JOIN r IN (SELECT VALUE [RAND(), RAND()]) ORDER BY r";
    let [first, second] = [5, 100].map(|page_size| joined(pages(text, &items, page_size, 1).unwrap()));
    let numbers: Vec<f64> = first.iter().map(|row| row.parse().unwrap()).collect();
    assert!(numbers.len() == 24 && numbers.is_sorted_by(|low, high| low < high), "{numbers:?}");
    assert!(numbers[0] >= 0.0 && numbers[23] < 1.0 && first != second);
}

#[test]
fn a_document_id_follows_the_key() {
    let ids = |items: [&str; 3]| rows("SELECT DISTINCT VALUE DocumentId(c) FROM c", &store(items)).unwrap();
    assert_eq!(ids(["{}"; 3]).len(), 3);
    assert_eq!(ids(["{}"; 3]), ids([r#"{"changed":1}"#; 3]));
}
