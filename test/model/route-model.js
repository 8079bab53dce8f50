// Route tables and requests from a small alphabet, so that they often meet, and a plain first-match
// scan over them. It reads the RouteMatch as the control plane wrote it (gRFC A28, docs/routing.md).
const fc = require('fast-check');

const MAX_ROUTES = 12;

const oneOf = (...values) => fc.constantFrom(...values);
const sometimes = (...values) => oneOf(...values.map(() => []), ...values.map(value => [value]));
const wordsOf = (letters, length) =>
  length === 0 ? [''] : ['', ...wordsOf(letters, length - 1).flatMap(w => letters.map(l => l + w))];

/** A gRPC path may hold a doubled slash, but the HTTP adapter refuses one before it routes. */
const pathsOf = length =>
  wordsOf(['a', 'A', 'b', '/'], length)
    .map(word => `/${word}`)
    .filter(path => !path.includes('//'));
const TEXTS = [...pathsOf(1), ...pathsOf(2), ...pathsOf(3)];

const path = fc.oneof(
  oneOf(...TEXTS.map(text => ({ path: text }))),
  oneOf(...['', ...TEXTS].map(prefix => ({ prefix }))),
  oneOf(...['', '', ...pathsOf(1)].map(prefix => ({ prefix }))),
  oneOf(
    ...TEXTS.filter(text => !text.endsWith('/')).map(text => ({ path_separated_prefix: text })),
    ...['/a.?', '/[ab]+', '.*/b', '/a|/b/.*', '/A.*'].map(regex => ({ safe_regex: { regex } })),
  ),
);

const STRING_TESTS = [
  { exact: 'x' },
  { exact: 'X', ignore_case: true },
  { prefix: 'x' },
  { suffix: 'Y', ignore_case: true },
  { contains: ',' },
  { safe_regex: { regex: 'x?y?' } },
];
const exactHeader = oneOf(
  ...['role', 'role', 'Tier'].flatMap(name =>
    ['x', 'y', 'x,y', ''].map(exact => ({ name, string_match: { exact } })),
  ),
);
const anyHeader = oneOf(
  ...['role', 'Tier'].flatMap(name =>
    [
      ...STRING_TESTS.map(string_match => ({ string_match })),
      { range_match: { start: 1, end: 7 } },
      { present_match: true },
      { present_match: false },
    ].flatMap(test => [
      { name, ...test },
      { name, ...test, invert_match: true },
      { name, ...test, treat_missing_header_as_empty: true },
      { name, ...test, invert_match: true, treat_missing_header_as_empty: true },
    ]),
  ),
  { name: ':method', string_match: { exact: 'POST' } },
  { name: 'content-type', string_match: { exact: 'application/grpc' } },
);
const share = numerator => ({ runtime_fraction: { default_value: { numerator } } });
const extra = sometimes(
  { grpc: {} },
  { query_parameters: [{ name: 'q', present_match: true }] },
  { query_parameters: [{ name: 'q', string_match: { exact: 'x' } }] },
  ...[0, 30, 70, 100].map(share),
);
const headers = fc.oneof(
  fc.constant([]),
  fc.tuple(exactHeader),
  fc.array(fc.oneof(exactHeader, anyHeader), { minLength: 1, maxLength: 2 }),
);
const match = fc
  .tuple(path, fc.boolean(), headers, extra)
  .map(([path, case_sensitive, headers, [more]]) => ({
    ...path,
    case_sensitive,
    headers,
    ...more,
  }));

const lines = oneOf(
  [],
  [],
  ['x'],
  ['x'],
  ['y'],
  ['X'],
  [''],
  ['1'],
  ['7'],
  ['x,y'],
  ['x', 'y'],
  ['y', '1'],
);
const request = fc
  .tuple(
    oneOf(...TEXTS, ...pathsOf(4).filter((_, index) => index % 3 === 0)),
    oneOf('', '', '?q', '?q=x', '?q=y&q=x', '?qq=x&q=x'),
    oneOf('GET', 'POST'),
    oneOf([], ['application/grpc'], ['application/grpc+proto'], ['application/grpc-web']),
    lines,
    lines,
  )
  .map(([path, search, method, type, role, tier]) => ({
    path,
    search,
    method,
    headers: { role, tier, 'content-type': type },
  }));

/** The index remembers paths, so a table is asked a sequence of requests. */
const routingCase = fc.record({
  matches: fc.array(match, { minLength: 1, maxLength: MAX_ROUTES, size: 'max' }),
  requests: fc.array(request, { minLength: 1, maxLength: 24, size: 'max' }),
});

function passesString({ exact, prefix, suffix, contains, safe_regex, ignore_case }, given) {
  if (safe_regex) return new RegExp(`^(?:${safe_regex.regex})$`).test(given);
  const fold = text => (ignore_case ? text.toLowerCase() : text);
  if (prefix !== undefined) return fold(given).startsWith(fold(prefix));
  if (suffix !== undefined) return fold(given).endsWith(fold(suffix));
  if (contains !== undefined) return fold(given).includes(fold(contains));
  return fold(given) === fold(exact);
}

function passesPath(
  { path, prefix, path_separated_prefix: stem, safe_regex, case_sensitive },
  given,
) {
  const tests = stem
    ? [{ exact: stem }, { prefix: `${stem}/` }]
    : [{ exact: path, prefix, safe_regex }];
  return tests.some(test => passesString({ ...test, ignore_case: !case_sensitive }, given));
}

function passesHeader(matcher, given) {
  const { string_match, range_match: range, present_match, invert_match = false } = matcher;
  const values = given.length === 0 && matcher.treat_missing_header_as_empty ? [''] : given;
  if (present_match !== undefined) return (values.length > 0 === present_match) !== invert_match;
  const passes = value =>
    range
      ? /^\d+$/.test(value) && value >= range.start && value < range.end
      : passesString(string_match, value);
  return values.length > 0 && values.some(passes) !== invert_match;
}

/** A gRPC call is a POST with one content type and no query, and its repeats are joined. */
function viewOf(protocol, { search, method, headers }) {
  if (protocol === 'http') {
    return { query: new URLSearchParams(search), headers: { ...headers, ':method': [method] } };
  }
  const join = values => (values.length > 0 ? [values.join()] : []);
  return {
    query: new URLSearchParams(),
    headers: {
      role: join(headers.role),
      tier: join(headers.tier),
      ':method': ['POST'],
      'content-type': ['application/grpc'],
    },
  };
}

/** The position of the first route that takes the request, or -1. Every random draw is one half. */
function firstMatch(matches, protocol, request) {
  const { query, headers } = viewOf(protocol, request);
  const isGrpc = ['application/grpc', 'application/grpc+proto'].includes(
    headers['content-type'][0],
  );
  return matches.findIndex(
    match =>
      passesPath(match, request.path) &&
      match.headers.every(each => passesHeader(each, headers[each.name.toLowerCase()] ?? [])) &&
      (match.query_parameters ?? []).every(
        ({ name, string_match }) =>
          query.has(name) && (!string_match || passesString(string_match, query.get(name))),
      ) &&
      (!match.grpc || isGrpc) &&
      (match.runtime_fraction?.default_value.numerator ?? 100) > 50,
  );
}

module.exports = { MAX_ROUTES, firstMatch, routingCase };
