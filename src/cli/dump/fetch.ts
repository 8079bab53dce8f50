import { get as httpGet, type IncomingMessage } from 'node:http';
import { get as httpsGet } from 'node:https';
import type { XdsDump } from '../../inspect/dump';
import { isObject } from '../../util/collections';
import { messageOf } from '../../util/errors';
import { MIB } from '../../util/text-file';
import { seconds } from '../terminal';

const MAX_DUMP_BYTES = 256 * MIB;
const ADVICE = 'give the URL at which createAdminHandler is mounted';

/** Follows no redirect, so a user name and password in the URL go to that host alone. */
export async function fetchDump(url: URL, timeoutMs: number): Promise<XdsDump> {
  const signal = AbortSignal.timeout(timeoutMs);
  try {
    return parse(await read(await request(url, signal)));
  } catch (error) {
    const problem = signal.aborted
      ? `no whole reply came within ${seconds(timeoutMs)}`
      : // A host with several addresses fails with a code and no message.
        messageOf(error) || (error as NodeJS.ErrnoException).code;
    throw new Error(`cannot read ${url.origin}${url.pathname}: ${problem}`);
  }
}

function request(url: URL, signal: AbortSignal): Promise<IncomingMessage> {
  const get = url.protocol === 'https:' ? httpsGet : httpGet;
  const options = { signal, agent: false, headers: { accept: 'application/json' } };
  return new Promise((resolve, reject) => get(url, options, resolve).on('error', reject));
}

async function read(response: IncomingMessage): Promise<string> {
  const tooLarge = new Error(`the reply is above the limit of ${MAX_DUMP_BYTES / MIB} MiB`);
  try {
    const { statusCode, headers } = response;
    if (statusCode === 401 || statusCode === 403)
      throw new Error(`the reply is HTTP ${statusCode}; check the URL's user name and password`);
    if (statusCode !== 200) throw new Error(`the reply is HTTP ${statusCode}; ${ADVICE}`);
    if (Number(headers['content-length']) > MAX_DUMP_BYTES) throw tooLarge;
    const chunks: Buffer[] = [];
    let size = 0;
    for await (const chunk of response as AsyncIterable<Buffer>) {
      if ((size += chunk.length) > MAX_DUMP_BYTES) throw tooLarge;
      chunks.push(chunk);
    }
    return new TextDecoder().decode(Buffer.concat(chunks));
  } finally {
    response.destroy();
  }
}

function parse(text: string): XdsDump {
  let json: unknown;
  try {
    json = JSON.parse(text);
  } catch {
    // The parser's message would quote the reply, which could be anything.
    throw new Error(`the reply is not JSON; ${ADVICE}`);
  }
  const fault = faultOf(json, DUMP, '');
  if (fault) throw new Error(`the reply is not an xds-mesh dump (${fault}); ${ADVICE}`);
  return json as XdsDump;
}

/** A field whose name ends in `?` is optional. */
type Shape = 'string' | 'number' | readonly [Shape] | { readonly [field: string]: Shape };

const ERROR: Shape = { message: 'string' };
const RESOURCE: Shape = {
  name: 'string',
  state: 'string',
  'version?': 'string',
  'rejectedVersion?': 'string',
  'ttlMs?': 'number',
  'expiresInMs?': 'number',
  'error?': 'string',
  'skipped?': ['string'],
};
const TYPE: Shape = { typeUrl: 'string', resources: [RESOURCE] };
const ROUTE: Shape = {
  name: 'string',
  match: 'string',
  'action?': 'string',
  clusters: [{ name: 'string', share: 'number' }],
};
const ENDPOINT: Shape = {
  address: 'string',
  priority: 'number',
  locality: 'string',
  weight: 'number',
  health: 'string',
  share: 'number',
  'connection?': 'string',
  'failure?': 'string',
  'requests?': 'number',
};
const TABLE: Shape = {
  'scope?': 'string',
  routeConfiguration: 'string',
  virtualHost: 'string',
  routes: [ROUTE],
};
const TARGET: Shape = {
  name: 'string',
  listener: 'string',
  'host?': 'string',
  state: 'string',
  'error?': ERROR,
  tables: [TABLE],
};
const CLUSTER: Shape = {
  name: 'string',
  kind: 'string',
  policy: 'string',
  'endpointsName?': 'string',
  'members?': ['string'],
  'error?': ERROR,
  endpoints: [ENDPOINT],
};
/** What the tree needs of a dump. Other fields pass unchecked, so a newer process can be read. */
const DUMP: Shape = {
  node: { id: 'string' },
  'linkerd?': {
    'identity?': { name: 'string', state: 'string', 'error?': 'string' },
    'inbound?': [{ port: 'number', policy: 'string', 'error?': ERROR }],
  },
  servers: [
    { uri: 'string', apiType: 'string', state: 'string', 'error?': 'string', types: [TYPE] },
  ],
  sources: [{ description: 'string', 'error?': 'string', types: [TYPE] }],
  targets: [TARGET],
  clusters: [CLUSTER],
};

/** Why `json` does not have this shape, if it does not. */
function faultOf(json: unknown, shape: Shape, path: string): string | undefined {
  if (json === undefined) return `${path} is missing`;
  if (typeof shape === 'string')
    return typeof json === shape ? undefined : `${path} is not a ${shape}`;
  if (Array.isArray(shape)) {
    if (!Array.isArray(json)) return `${path} is not a list`;
    for (const [index, item] of json.entries()) {
      const fault = faultOf(item, shape[0] as Shape, `${path}[${index}]`);
      if (fault) return fault;
    }
    return undefined;
  }
  if (!isObject(json)) return `${path || 'it'} is not an object`;
  for (const [key, inner] of Object.entries<Shape>(shape as Record<string, Shape>)) {
    const field = key.replace('?', '');
    if (field !== key && json[field] === undefined) continue;
    const fault = faultOf(json[field], inner, path ? `${path}.${field}` : field);
    if (fault) return fault;
  }
  return undefined;
}
