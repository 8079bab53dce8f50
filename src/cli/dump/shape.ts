// What the tree needs of a dump that came over the network. Other fields pass unchecked, so that
// a newer process can be read.
import { isObject } from '../../util/objects';

/** A field whose name ends in `?` is optional. */
type Shape = 'string' | 'number' | readonly [Shape] | { readonly [field: string]: Shape };

const ERROR: Shape = { message: 'string' };
const TYPE: Shape = {
  typeUrl: 'string',
  resources: [
    {
      name: 'string',
      state: 'string',
      'version?': 'string',
      'rejectedVersion?': 'string',
      'ttlMs?': 'number',
      'expiresInMs?': 'number',
      'error?': 'string',
      'skipped?': ['string'],
    },
  ],
};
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
const DUMP: Shape = {
  node: { id: 'string' },
  'linkerd?': {
    'identity?': { name: 'string', state: 'string', 'error?': 'string' },
    'inbound?': [{ port: 'number', policy: 'string', 'error?': { message: 'string' } }],
  },
  servers: [
    { uri: 'string', apiType: 'string', state: 'string', 'error?': 'string', types: [TYPE] },
  ],
  sources: [{ description: 'string', 'error?': 'string', types: [TYPE] }],
  targets: [
    {
      name: 'string',
      listener: 'string',
      'host?': 'string',
      state: 'string',
      'error?': ERROR,
      tables: [
        {
          'scope?': 'string',
          routeConfiguration: 'string',
          virtualHost: 'string',
          routes: [ROUTE],
        },
      ],
    },
  ],
  clusters: [
    {
      name: 'string',
      kind: 'string',
      policy: 'string',
      'endpointsName?': 'string',
      'members?': ['string'],
      'error?': ERROR,
      endpoints: [ENDPOINT],
    },
  ],
};

/** Why `json` is not a dump, if it is not. */
export const faultOfDump = (json: unknown): string | undefined => faultOf(json, DUMP, '');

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
