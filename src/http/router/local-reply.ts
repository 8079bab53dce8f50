// Applies a Listener's `local_reply_config`.
import type { LocalReplies, ReplyFilter, ReplyPart } from '../../resources/model/http-settings';
import { applyEdits } from '../../routing/header-edits';
import type { Facts } from '../../routing/header-values';
import type { Failure } from '../../routing/http-response';
import { matchesHeader } from '../../routing/match';
import type { RouteRequest } from '../../routing/request';
import type { LocalResponse } from './local-response';

type Request = Pick<RouteRequest, 'header' | 'headers'>;

/** `failure` is set if the response stands for one. */
export function mapLocalReply(
  { mappers, format: usualFormat }: LocalReplies,
  response: LocalResponse,
  request: Request,
  failure?: Failure,
): LocalResponse {
  const { headers } = response;
  const flag = failure && flagOf(failure);
  const mapper = mappers.find(({ filter }) => matches(filter, response.status, flag, request));
  const status = mapper?.status ?? response.status;
  const format = mapper?.format ?? usualFormat;
  if (!mapper && !format) return response;
  // The values have no operators, so they read no facts.
  if (mapper) applyEdits([{ remove: [], add: mapper.headers }], headers, {} as Facts);
  let body = mapper?.body === undefined ? response.body : Buffer.from(mapper.body);
  if (format) {
    const text = body.toString();
    body = Buffer.from(format.parts.map(part => write(part, status, text, request)).join(''));
    headers.set('content-type', format.contentType);
  }
  return { ...response, status, body };
}

/** Envoy's response flag, where a code tells it. */
function flagOf({ error, status }: Failure): string | undefined {
  switch (error.code) {
    case 'NO_SCOPE':
    case 'NO_VIRTUAL_HOST':
    case 'NO_ROUTE':
      return status === 404 ? 'NR' : undefined;
    case 'NO_ENDPOINTS':
    case 'NO_HEALTHY_ENDPOINTS':
      return 'UH';
    case 'CIRCUIT_OPEN':
      return 'UO';
    case 'UPSTREAM_TIMEOUT':
      return status === 504 ? 'UT' : undefined;
    default:
      return undefined;
  }
}

function matches(
  filter: ReplyFilter,
  status: number,
  flag: string | undefined,
  request: Request,
): boolean {
  switch (filter.kind) {
    case 'status': {
      const { op, status: other } = filter;
      return {
        EQ: status === other,
        NE: status !== other,
        GE: status >= other,
        LE: status <= other,
      }[op];
    }
    case 'header':
      return matchesHeader(filter.matcher, request);
    case 'flag':
      return flag !== undefined && filter.flags.includes(flag);
    case 'and':
      return filter.filters.every(each => matches(each, status, flag, request));
    case 'or':
      return filter.filters.some(each => matches(each, status, flag, request));
  }
}

function write(part: ReplyPart, status: number, body: string, request: Request): string {
  if (typeof part === 'string') return part;
  const { source, place } = part;
  const sent = typeof source === 'object' ? request.header(source.header) : undefined;
  const value =
    source === 'status'
      ? status
      : source === 'body'
        ? body
        : sent && Buffer.from(sent, 'latin1').toString();
  if (place === 'json') return JSON.stringify(value ?? null);
  const text = String(value ?? '-');
  if (place === 'string') return JSON.stringify(text).slice(1, -1);
  // A body comes from the configuration, which may well give it markup of its own.
  return place === 'markup' && sent ? text.replace(/[&<>"']/g, c => `&#${c.charCodeAt(0)};`) : text;
}
