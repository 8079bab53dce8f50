// Runs a route's steps as one HTTP filter, which every adapter and `explain` know how to use.
import type { Filter, FilterType } from '../../filters/filter';
import type { FilterOverrides, HttpFilter } from '../../resources/model/routes';
import { append } from '../../routing/header-edits';
import type { Refusal, Stream } from '../../routing/stream';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { searchOf } from './match';
import {
  type Failure,
  fault,
  type HeaderStep,
  locationOf,
  type Redirect,
  type Step,
} from './steps';

interface Config {
  /** The name of the target, or of the route on the way in. */
  readonly name: string;
  readonly steps: readonly Step[];
  /** How much of the path the route's prefix covers. Unset if it does not match by prefix. */
  readonly prefixLength?: number | undefined;
  readonly allowsL5dHeaders?: boolean | undefined;
}

const NAME = 'linkerd.route';
/** What a sidecar gives a gRPC call that is redirected. */
const NOT_FOUND = 5;
/** What the sidecar of a pod that is called tells its caller's sidecar, and not the application. */
const isProxyHeader = (name: string): boolean => name.startsWith('l5d-proxy-');
/** By these a request asks its sidecar for something. We cannot do it, and so do not send it. */
const DEMANDS = ['l5d-require-id'];
const ALL_DEMANDS = [
  ...DEMANDS,
  ...['timeout', 'request-timeout', 'response-timeout'].map(name => `l5d-${name}`),
  ...['http', 'grpc', 'limit', 'timeout'].map(name => `l5d-retry-${name}`),
];

const definition: FilterType<Config | undefined> = {
  type: NAME,
  sides: ['outbound'],
  parse: () => undefined,
  create: config => config && create(config),
};

export const ROUTE_FILTER: HttpFilter = {
  name: NAME,
  type: NAME,
  config: undefined,
  disabled: false,
  definition: () => definition,
};

export function overridesFor(config: Config): FilterOverrides {
  return { [NAME]: { type: NAME, config, disabled: false } };
}

export function hasSteps(overrides: FilterOverrides): boolean {
  return (overrides[NAME]?.config as Config).steps.length > 0;
}

function create(config: Config): Filter {
  const { steps } = config;
  // A response meets its backend's filters before its route's, but each list is in its own order.
  const responseEdits = steps.flatMap(step => (step.kind === 'response' ? step.edits : []));
  const requestEdits = steps.flatMap(step => (step.kind === 'request' ? step.edits : []));
  const isEdited = (name: string): boolean => requestEdits.some(each => each.name === name);
  const run = (stream: Stream): Refusal | undefined => {
    if (requestEdits.length > 0) stream.keepForReroute(isEdited);
    for (const step of steps) {
      const refusal = runStep(step, config, stream);
      if (refusal) return refusal;
    }
    return unmetDemand(config, stream);
  };
  return {
    onRequest: run,
    onReroute: run,
    foresee(stream) {
      for (const step of steps) {
        const share = step.kind === 'fail' ? step.share : 1;
        const value = share > 0 && refusalOf(step, config, stream);
        if (value) return { refusal: { value, share } };
      }
      const value = unmetDemand(config, stream);
      return value ? { refusal: { value, share: 1 } } : {};
    },
    onResponse(_, { headers, upstream }) {
      if (!upstream) return;
      headers.removeWhere(isProxyHeader);
      for (const { kind, name, value } of responseEdits) {
        if (kind !== 'add') headers.remove(name);
        if (kind !== 'remove') headers.add(name, value);
      }
    },
  };
}

/** Takes a request through one step, on the way out or on the way in. */
export function runStep(step: Step, config: Config, stream: Stream): Refusal | undefined {
  if (step.kind === 'request') edit(stream, step.edits);
  if (step.kind === 'fail' && stream.env.random() >= step.share) return undefined;
  return refusalOf(step, config, stream);
}

function edit({ request: { headers } }: Stream, edits: readonly HeaderStep[]): void {
  for (const { kind, name, value } of edits) {
    // The route's `hostRewrite` sets it.
    if (name === 'host') continue;
    if (kind === 'remove') headers.remove(name);
    else if (kind === 'set') headers.set(name, value);
    else append(headers, name, value);
  }
}

function unmetDemand(config: Config, stream: Stream): Refusal | undefined {
  for (const name of config.allowsL5dHeaders ? ALL_DEMANDS : DEMANDS) {
    if (stream.request.header(name) === undefined) continue;
    const problem = `The request has the header ${name}, which is not supported`;
    return failWith(fault('UNSUPPORTED_ACTION', 500, problem), config, stream);
  }
  return undefined;
}

function refusalOf(step: Step, config: Config, stream: Stream): Refusal | undefined {
  if (step.kind === 'fail') return failWith(step, config, stream);
  return step.kind === 'redirect' ? redirectTo(step.redirect, config, stream) : undefined;
}

function failWith(failure: Failure, { name }: Config, { request }: Stream): Refusal {
  const { httpStatus, grpcStatus, message, code } = failure;
  if (!code) return { httpStatus, grpcStatus, message, body: message };
  const error = new XdsError(code, `${message}, for ${quote(request.path)} at ${quote(name)}`);
  return { httpStatus, grpcStatus, message: error.message, error };
}

function redirectTo(redirect: Redirect, config: Config, stream: Stream): Refusal | undefined {
  const { request } = stream;
  const { prefixLength } = config;
  if (redirect.prefix !== undefined && prefixLength === undefined) {
    const problem = 'The redirect replaces a prefix, but its route does not match by prefix';
    return failWith(fault('UNSUPPORTED_ACTION', 500, problem), config, stream);
  }
  const from = {
    scheme: request.scheme ?? 'http',
    authority: request.header(':authority') ?? config.name,
    path: request.path,
    search: searchOf(request.header(':path')),
  };
  const location = locationOf(redirect, from, prefixLength ?? 0);
  if (location === undefined) return undefined;
  return {
    httpStatus: redirect.status,
    grpcStatus: NOT_FOUND,
    message: `The route redirects with status ${redirect.status}`,
    headers: [['location', location]],
  };
}
