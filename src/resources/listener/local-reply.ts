// `local_reply_config`, which rewrites the responses that no endpoint sends.
import { quote } from '../../util/text';
import type * as main from '../../wire/config';
import { envoy, type google } from '../../wire/generated/local-reply';
import { validateHeader } from '../matchers';
import type { LocalReplies, ReplyFilter, ReplyFormat, ReplyPart } from '../model/http-settings';
import { validateAdditions } from '../route/header-edits';
import { decodeDeferred, fromEnum, headerText, headerToRead } from '../route/reading';
import type { Validation } from '../validation';

type Optional<Message> = Message | null | undefined;

const { HttpConnectionManager } = envoy.extensions.filters.network.http_connection_manager.v3;
const COMPARISONS = ['EQ', 'GE', 'LE', 'NE'] as const;
/** Those that can be told from a failure's code, by both of Envoy's names. */
const FLAGS = new Map(
  Object.entries({
    NR: 'NoRouteFound',
    UH: 'NoHealthyUpstream',
    UO: 'UpstreamOverflow',
    UT: 'UpstreamRequestTimeout',
  }).flatMap(([short, long]) => [short, long].map(name => [name, short])),
);
/** An escaped percent sign, an operator that we have, or the start of one that we lack. */
const OPERATOR = /%%|%(LOCAL_REPLY_BODY|RESPONSE_CODE)%|%REQ\(([^()?]+)\)%|%\w*/g;

export function validateLocalReplies(
  manager: main.HttpConnectionManager,
  check: Validation,
): LocalReplies | undefined {
  const config = decodeDeferred(HttpConnectionManager, manager, check).localReplyConfig;
  if (!config) return undefined;
  return check.within('local_reply_config', () => ({
    format: validateFormat('body_format', config.bodyFormat, check),
    mappers: check.each('mappers', config.mappers, mapper => {
      const status = mapper.statusCode?.value;
      if (status !== undefined && (status < 200 || status > 599)) {
        check.reject('status_code', `is ${status}, not from 200 to 599`);
      }
      const headers = validateAdditions('headers_to_add', mapper.headersToAdd, check);
      if (headers.some(({ value }) => value.some(part => typeof part !== 'string'))) {
        check.refuse('headers_to_add', 'has an operator, which is not supported here');
      }
      return {
        filter: check.within('filter', () => validateFilter(mapper.filter, check)),
        status,
        headers,
        body: mapper.body ? inlineText('body', mapper.body, check) : undefined,
        format: validateFormat('body_format_override', mapper.bodyFormatOverride, check),
      };
    }),
  }));
}

function validateFilter(
  message: Optional<envoy.config.accesslog.v3.AccessLogFilter>,
  check: Validation,
): ReplyFilter {
  const { statusCodeFilter, andFilter, orFilter, headerFilter, responseFlagFilter } = message ?? {};
  const { comparison } = statusCodeFilter ?? {};
  if (comparison) {
    const op = fromEnum('status_code_filter.comparison.op', comparison.op, COMPARISONS, check);
    return { kind: 'status', op, status: comparison.value?.defaultValue ?? 0 };
  }
  const { header } = headerFilter ?? {};
  if (header) {
    const matcher = check.within('header_filter.header', () => validateHeader(header, check));
    return { kind: 'header', matcher };
  }
  if (responseFlagFilter) {
    const field = 'response_flag_filter.flags';
    if (responseFlagFilter.flags.length === 0) check.reject(field, 'must name the flags');
    const flags = check.each(
      field,
      responseFlagFilter.flags,
      name => FLAGS.get(name) ?? check.refuse('', `is ${quote(name)}, which is not supported`),
    );
    return { kind: 'flag', flags };
  }
  const kind = andFilter ? 'and' : 'or';
  const { filters } = andFilter ?? orFilter ?? check.reject('', 'needs a condition');
  return {
    kind,
    filters: check.each(`${kind}_filter.filters`, filters, each => validateFilter(each, check)),
  };
}

function validateFormat(
  field: string,
  message: Optional<envoy.config.core.v3.SubstitutionFormatString>,
  check: Validation,
): ReplyFormat | undefined {
  if (!message) return undefined;
  return check.within(field, () => {
    const { jsonFormat, textFormat, textFormatSource: source } = message;
    const contentType =
      headerText('content_type', message.contentType, check) ||
      (jsonFormat ? 'application/json' : 'text/plain');
    if (jsonFormat) {
      const parts = check.within('json_format', () => objectParts(jsonFormat, check));
      return { contentType, parts: [...parts, '\n'] };
    }
    const text = textFormat ?? (source && inlineText('text_format_source', source, check));
    if (typeof text !== 'string') check.reject('', 'needs a text or a JSON format');
    // Envoy would put a caller's own text into a page, or between quotes, as it is.
    const place = /html|xml/i.test(contentType)
      ? 'markup'
      : /json/i.test(contentType)
        ? 'string'
        : 'text';
    return { contentType, parts: textParts(text, place, check) };
  });
}

/** A file or a variable would let a control plane publish what is on this machine. */
function inlineText(
  field: string,
  source: envoy.config.core.v3.DataSource,
  check: Validation,
): string {
  const inline = source.inlineString ?? source.inlineBytes;
  return Buffer.from(inline ?? check.refuse(field, 'must be given inline')).toString();
}

function textParts(
  text: string,
  place: Exclude<ReplyPart, string>['place'],
  check: Validation,
): ReplyPart[] {
  const parts: ReplyPart[] = [];
  let position = 0;
  for (const { 0: whole, 1: command, 2: header, index } of text.matchAll(OPERATOR)) {
    parts.push(text.slice(position, index));
    position = index + whole.length;
    if (whole === '%%') parts.push('%');
    else if (header) parts.push({ place, source: { header: headerToRead('', header, check) } });
    else if (command)
      parts.push({ place, source: command === 'RESPONSE_CODE' ? 'status' : 'body' });
    else check.refuse('', `has the operator ${quote(whole)}, which is not supported`);
  }
  return [...parts, text.slice(position)].filter(Boolean);
}

/** Envoy writes the members in the order of their names. */
function objectParts({ fields }: google.protobuf.Struct, check: Validation): ReplyPart[] {
  const members = Object.entries(fields).sort(([a], [b]) => (a < b ? -1 : 1));
  const parts = members.flatMap(([name, value], i) => [
    `${i > 0 ? ',' : ''}${JSON.stringify(name)}:`,
    ...check.within(quote(name), () => valueParts(value, check)),
  ]);
  return ['{', ...parts, '}'];
}

function valueParts(value: google.protobuf.Value, check: Validation): ReplyPart[] {
  const { structValue, listValue, stringValue, numberValue, boolValue } = value;
  if (structValue) return objectParts(structValue, check);
  if (listValue) {
    const items = check.each('values', listValue.values, each => valueParts(each, check));
    return ['[', ...items.flatMap((item, i) => (i > 0 ? [',', ...item] : item)), ']'];
  }
  if (typeof stringValue !== 'string') return [JSON.stringify(numberValue ?? boolValue ?? null)];
  const parts = textParts(stringValue, 'string', check);
  const [first] = parts;
  // An operator that is a whole value keeps its type.
  if (parts.length === 1 && typeof first === 'object') return [{ ...first, place: 'json' }];
  const escaped = parts.map(part =>
    typeof part === 'string' ? JSON.stringify(part).slice(1, -1) : part,
  );
  return ['"', ...escaped, '"'];
}
