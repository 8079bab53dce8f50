// Makes a user's definition into a type of filter, which then runs as a built-in one does.
import type { FilterParser } from '../../resources/listener/http-filters';
import type { Side } from '../../resources/model/listener';
import { isV2, TYPED_STRUCTS } from '../../resources/type-url';
import type { Validation } from '../../resources/validation';
import { filterFailure, type Stream } from '../../routing/stream';
import { MAX_TIMEOUT_MS } from '../../util/clock';
import { isObject } from '../../util/collections';
import { Secret } from '../../util/secret';
import { quote } from '../../util/text';
import { reasonOf, synchronous } from '../../util/user-code';
import { xds } from '../../wire/generated/policies';
import { asBuffer } from '../../wire/scalars';
import { fromStruct, READ_AS_JSON } from '../../wire/struct';
import type { Filter, FilterContext, FilterType } from '../filter';
import { findFilter, REGISTERED } from '../index';
import { refusing } from '../runner';
import type { FilterDefinition } from './register';
import { FilterView } from './view';

type Definition = FilterDefinition<unknown>;
type Reader = Pick<Definition, 'decode' | 'parse'>;

const SIDES: readonly Side[] = ['outbound', 'inbound', 'cluster', 'network'];
const TIMEOUT_MS = 5000;
const MESSAGE_NAME = /^[a-z_][\w.-]*$/i;
/** These are ours too, although the table of filters does not list them. */
const STRUCTURAL =
  /^envoy\.(config\.|extensions\.(transport_sockets|filters\.\w+\.(http_connection_manager|tcp_proxy|upstream_codec))\.)/;

/** What `parse` has made may hold a key, so neither JSON nor `util.inspect` shows it. */
class Parsed {
  readonly #value: unknown;
  /** It is equal for two that were read from the same configuration. */
  readonly fingerprint: string;

  constructor(value: unknown, source: string) {
    this.#value = value;
    this.fingerprint = new Secret(source).fingerprint;
  }

  get value(): unknown {
    return this.#value;
  }
}

/** One filter's view of one request, and the configuration under which it judged that. */
interface Visit {
  readonly view: FilterView;
  readonly judgedBy: string;
}

/** Each request has one for each of its filters. */
const visits = new WeakMap<Stream, Map<string, Visit>>();

export function addFilter(type: string, definition: Definition): void {
  checkDefinition(type, definition);
  const { override } = definition;
  const sides = [...(definition.sides ?? ['outbound', 'inbound'])];
  const filter: FilterType<Parsed> = {
    ...parserOf(type, definition),
    ...(override && { override: parserOf(override.type, override) }),
    sides,
    mayAuthorize: true,
    // One that is only for callers is there to guard against them.
    ...(sides.every(side => side === 'inbound' || side === 'network') && {
      enforcesSecurity: true,
    }),
    create(config, context) {
      const isServed = context.role === 'server' || context.role === 'sidecar';
      if (!isServed || sides.includes('inbound') || sides.includes('network')) {
        return createFilter(definition, config, context);
      }
      // A proxy's Listener is read before it is known whether a gateway or a served port follows it.
      const problem = `Filter ${quote(context.name)} is not registered for the side "inbound"`;
      return refusing(() => filterFailure(problem));
    },
  };
  for (const name of override ? [type, override.type] : [type]) {
    REGISTERED.set(name, filter);
    READ_AS_JSON.add(name);
  }
}

function checkDefinition(type: string, definition: Definition): void {
  checkType(type);
  const demand = (isMet: boolean, need: string): void => {
    if (!isMet) throw new TypeError(`Filter ${quote(type)} needs ${need}`);
  };
  demand(isObject(definition), 'a definition, such as { parse, onRequest }');
  const { sides = SIDES, timeoutMs = TIMEOUT_MS, override } = definition;
  const functions = (owner: object, ...names: string[]): void => {
    for (const name of names) {
      const given: unknown = Reflect.get(owner, name);
      demand(given === undefined || typeof given === 'function', `\`${name}\` to be a function`);
    }
  };
  functions(definition, 'decode', 'parse', 'onRequest', 'onResponse');
  // A misspelt hook would otherwise let every request through.
  demand(
    definition.onRequest !== undefined || definition.onResponse !== undefined,
    'an `onRequest` or an `onResponse`',
  );
  demand(
    Array.isArray(sides) && sides.length > 0 && sides.every((side: Side) => SIDES.includes(side)),
    `\`sides\` to list some of ${SIDES.join(', ')}`,
  );
  demand(
    typeof timeoutMs === 'number' && timeoutMs > 0 && timeoutMs <= MAX_TIMEOUT_MS,
    `\`timeoutMs\` to be above 0 and at most ${MAX_TIMEOUT_MS}`,
  );
  if (override === undefined) return;
  demand(isObject(override) && override.type !== type, '`override` to have a `type` of its own');
  checkType(override.type);
  functions(override, 'decode', 'parse');
}

function checkType(type: string): void {
  if (typeof type !== 'string' || !MESSAGE_NAME.test(type)) {
    throw new TypeError('A filter needs the name of a message, such as "acme.Auth"');
  }
  if (isV2(type)) throw new TypeError(`${quote(type)} is from the xDS v2 API; v3 is needed`);
  if (REGISTERED.has(type)) throw new TypeError(`There is already a filter for ${quote(type)}`);
  if (findFilter(type) || STRUCTURAL.test(type) || TYPED_STRUCTS.includes(type)) {
    throw new TypeError(`${quote(type)} is built in, and cannot be replaced`);
  }
}

function parserOf(
  type: string,
  reader: Reader,
): Pick<FilterParser<Parsed>, 'type' | 'parse' | 'parseStruct'> {
  function parse(source: string, read: () => Record<string, unknown>, check: Validation): Parsed {
    // What a user's `parse` makes may hold state, which each resource must have for itself.
    check.noteUnrepeatable();
    try {
      const json = read();
      return new Parsed(reader.parse ? synchronous(reader.parse(json)) : json, source);
    } catch (error) {
      check.reject('', `was refused by filter ${quote(type)}: ${reasonOf(error)}`);
    }
  }
  return {
    type,
    parse(bytes, check) {
      if (!reader.decode && bytes.length > 0) {
        check.refuse('', `is protobuf, and filter ${quote(type)} has no \`decode\` to read it`);
      }
      const source = asBuffer(bytes).toString('base64');
      // It gets a copy, since the store compares each update with these bytes.
      const read = (): Record<string, unknown> =>
        reader.decode ? synchronous(reader.decode(Buffer.from(bytes))) : {};
      return parse(source, read, check);
    },
    parseStruct(bytes, check) {
      // The xds and udpa messages are the same on the wire.
      const { value } = check.decode(xds.type.v3.TypedStruct, bytes);
      const json = value ? fromStruct(value) : {};
      return parse(JSON.stringify(json), () => json, check);
    },
  };
}

function createFilter(
  definition: Definition,
  config: Parsed,
  { name, inChain }: FilterContext<Parsed>,
): Filter {
  const { timeoutMs = TIMEOUT_MS } = definition;
  // Two filters of a chain may have the same name.
  const key = `${name} ${inChain.fingerprint}`;
  const filter: Filter = {
    foresee: () => ({ isUndecided: true, reason: "it is the application's own code" }),
  };
  if (definition.onRequest) {
    filter.onRequest = stream => {
      const view = new FilterView(stream);
      const known = visits.get(stream) ?? new Map<string, Visit>();
      visits.set(stream, known.set(key, { view, judgedBy: config.fingerprint }));
      return view.judge(timeoutMs, request =>
        definition.onRequest?.(request, config.value, inChain.value),
      );
    };
    // What a user's code counts or sends must not happen twice unless the new route has other rules.
    filter.onReroute = stream => {
      if (visits.get(stream)?.get(key)?.judgedBy === config.fingerprint) return undefined;
      const problem = `Filter ${quote(name)} has not judged the request by the rules of its new route`;
      return { ...filterFailure(problem), canJudgeAgain: true };
    };
  }
  if (definition.onResponse) {
    filter.onResponse = (stream, response) => {
      const view = visits.get(stream)?.get(key)?.view ?? new FilterView(stream);
      view.show(response, shown => definition.onResponse?.(shown, config.value, inChain.value));
    };
  }
  return filter;
}
