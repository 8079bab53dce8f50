'use strict';

// What is fuzzed. These call the parsers directly, since a client would act on what it had read.
// A target has valid `seeds`, and can `mutate` one, `write` it as bytes, and `parse` those.
// `refusal` tells the errors that it may throw; a client reports each of them as an XdsError.
const library = require('xds-mesh');
const { withTtl } = require('xds-mesh/testing');
const { admitSource } = require('../../dist/bootstrap/management-servers');
const { loadBootstrap, parseBootstrap } = require('../../dist/bootstrap');
const { listenerNameOf, parseTargetName } = require('../../dist/resources/target-name');
const { tlsScopeOf } = require('../../dist/bootstrap/config');
const { policies } = require('../../dist/lb/policies');
const { toEndpoint } = require('../../dist/linkerd/destination/endpoints');
const { decodePolicy } = require('../../dist/linkerd/inbound/decode');
const { translate } = require('../../dist/linkerd/routes');
const { canonicalName } = require('../../dist/linkerd/addresses');
const { parseHeader } = require('../../dist/linkerd/transport-header');
const { RULES } = require('../../dist/resources/profile');
const { FieldError, Validation } = require('../../dist/resources/validation');
const xdstp = require('../../dist/resources/xdstp');
const { createFilterTable } = require('../../dist/filters');
const { readGrpcAnswer } = require('../../dist/filters/ext-authz/answer');
const { applyAnswer, refusalOf, validateEdits } = require('../../dist/filters/ext-authz/edits');
const { KeySet } = require('../../dist/filters/jwt/key-set');
const { outputOf } = require('../../dist/filters/jwt/provider');
const { Token, readToken } = require('../../dist/filters/jwt/token');
const { HeaderList } = require('../../dist/routing/http-headers');
const { HttpRequest } = require('../../dist/routing/http-request');
const format = require('../../dist/sources/file/format');
const { readDiscoveryJson } = require('../../dist/sources/json-response');
const { toWireNode } = require('../../dist/rpc/server-config');
const { DocumentError } = require('../../dist/util/document');
const { Log } = require('../../dist/util/log');
const { decodeText } = require('../../dist/util/text-file');
const { destination } = require('../../dist/wire/generated/linkerd-destination').io.linkerd.proxy;
const { outbound } = require('../../dist/wire/generated/linkerd-outbound').io.linkerd.proxy;
const { JsonError, encodeAny, encodeJson, typeOf } = require('../../dist/wire/json');
const linkerdWire = require('../support/linkerd/wire');
const { BOOTSTRAPS, ENVOY, GRPC } = require('./bootstraps');
const { ANSWERS, CLAIMS, KEY_SETS } = require('./guards');
const { http1Requests } = require('./http1');
const { MESSAGES, ORDERS } = require('./linkerd');
const { mutateBytes, mutateText } = require('./mutate-bytes');
const { createJsonMutator, save } = require('./mutate-json');
const { createWireMutator } = require('./mutate-wire');
const { RESOURCES } = require('./resources');

const RESPONSE = 'envoy.service.discovery.v3.DiscoveryResponse';
const TYPES = new Map(
  Object.values(library).flatMap(type => (type.typeUrl ? [[type.typeUrl, type]] : [])),
);
const log = new Log({ warn() {} });
const grpc = loadBootstrap(GRPC, log);

const isA =
  (...kinds) =>
  error =>
    kinds.some(kind => error instanceof kind);
/** Thrown on purpose, unlike the engine's TypeError and RangeError. */
const isPlain = error => error.constructor === Error;
const isMalformed = error => isPlain(error) || /runs past the end|out of range: \d/.test(error);

function contextOf(profile) {
  const bootstrap = profile === 'grpc' ? grpc : loadBootstrap(ENVOY, log);
  return {
    rules: RULES[profile],
    features: { trusted: true },
    server: 0,
    // A trusted control plane's `local_jwks` file is otherwise read as its Listener arrives.
    isOffline: true,
    admit: (transport, features) => admitSource(transport, bootstrap, features),
    tls: tlsScopeOf({ ...bootstrap, certificateProviders: grpc.certificateProviders }),
    serverListenerTemplate: grpc.serverListenerTemplate,
    policies,
    filters: createFilterTable(),
  };
}
const CONTEXTS = { grpc: contextOf('grpc'), envoy: contextOf('envoy') };

function decode({ typeUrl, bytes }, profile) {
  const type = TYPES.get(typeUrl);
  if (!type) throw new FieldError('it is of another type');
  const name = /LbEndpoint/.test(typeUrl) ? '' : attempt(() => type.nameOf(bytes));
  return type.decode(bytes, new Validation(CONTEXTS[profile], name));
}

/** A reader of bytes throws what it likes for malformed ones, and its caller words the error. */
function attempt(read) {
  try {
    return read();
  } catch (error) {
    throw isMalformed(error) ? new FieldError(error.message) : error;
  }
}

function decodeAll({ resources }) {
  return [...resources].map(item => {
    const fault = item instanceof Error ? item : item.invalid;
    if (fault) throw isMalformed(fault) ? new FieldError(fault.message) : fault;
    return item.body && decode(item.body, 'envoy');
  });
}

/** Seeds are `{ type, bytes }`, with a reflected type. */
const binary = (dice, seeds, parse, refusal) => {
  const mutate = createWireMutator(dice, typeOf);
  return {
    seeds,
    mutate: seed => ({ ...seed, bytes: mutate(seed.type, seed.bytes) }),
    write: ({ bytes }) => bytes,
    parse,
    refusal,
  };
};
const encoded = json => {
  const { typeUrl, bytes } = encodeAny(json);
  return { typeUrl, type: typeOf(typeUrl), bytes: Buffer.from(bytes) };
};
const resources = profile => dice =>
  binary(dice, RESOURCES.map(encoded), (_, seed) => decode(seed, profile), isA(FieldError));

const documents = (dice, seeds, parse, refusal) => ({
  seeds,
  mutate: createJsonMutator(dice, [seeds, RESOURCES]),
  write: document => save(document, dice),
  parse,
  refusal,
});
const FILES = RESOURCES.map((resource, i) => ({
  version_info: '1',
  resources: [i % 4 ? resource : withTtl(resource, 1000)],
}));

const names = (seeds, parse) => dice => ({
  seeds,
  mutate: name => mutateText(name, dice),
  write: name => Buffer.from(name, 'utf16le'),
  parse: (_, name) => parse(parseTargetName(name)),
  refusal: isA(library.XdsError),
});

const linkerd = (name, parse) => dice => {
  const type = linkerdWire.root.lookupType(`io.linkerd.proxy.${name}`);
  const seeds = MESSAGES[name].map(message => ({ type, bytes: linkerdWire.encode(name, message) }));
  return binary(dice, seeds, parse, error => error instanceof FieldError || isPlain(error));
};
const routesOf = found => translate({ name: ORDERS, toEndpoint: to => toEndpoint(to), ...found });

function acceptToken(claims) {
  const parts = [Buffer.from('{"alg":"ES256"}'), claims, Buffer.from('signature')];
  const token = readToken(parts.map(part => Buffer.from(part).toString('base64url')).join('.'));
  if (!(token instanceof Token)) throw new FieldError(token.message);
  const claimHeaders = Object.keys(token.claims).map(name => ({ name, path: [name] }));
  const provider = { claimHeaders, payloadInMetadata: 'a', spaceDelimitedClaims: ['scope'] };
  return outputOf(provider, token).headers;
}

function obey(bytes) {
  const answer = readGrpcAnswer(bytes);
  const request = new HttpRequest('GET', 'app', '/?a=1&d', new HeaderList(['x-a', 'c']), null);
  const result =
    answer.kind === 'allowed'
      ? validateEdits(answer, {}, request)
      : refusalOf(answer.reply, 403, {});
  if (answer.problem || typeof result === 'string') throw new FieldError(answer.problem ?? result);
  return result.kind ? applyAnswer(result, { request, addResponseHeader() {} }) : result;
}

const TARGETS = {
  bootstrap: dice =>
    documents(
      dice,
      BOOTSTRAPS,
      bytes => {
        const bootstrap = parseBootstrap(decodeText(bytes), 'the fuzzer', log);
        return [bootstrap, toWireNode(bootstrap.node, RULES[bootstrap.profile])];
      },
      error => error.code === 'BOOTSTRAP_INVALID' || /^is not UTF-8/.test(error.message),
    ),
  'grpc-resource': resources('grpc'),
  'envoy-resource': resources('envoy'),
  'text-file': dice =>
    documents(
      dice,
      FILES,
      bytes => {
        const document = format.parseText('resources', bytes);
        format.requireResources(document);
        return decodeAll(readDiscoveryJson(document, log));
      },
      isA(DocumentError, JsonError, FieldError),
    ),
  'binary-file': dice =>
    binary(
      dice,
      FILES.map(file => ({
        type: typeOf(RESPONSE),
        bytes: Buffer.from(encodeJson(RESPONSE, file)),
      })),
      bytes => decodeAll(format.parseBinary(bytes)),
      isA(DocumentError, FieldError),
    ),
  token: dice => documents(dice, CLAIMS, acceptToken, isA(FieldError)),
  'key-set': dice =>
    documents(
      dice,
      KEY_SETS,
      bytes => new KeySet(bytes),
      error => error instanceof DocumentError || isPlain(error),
    ),
  'check-response': dice => {
    const name = 'envoy.service.auth.v3.CheckResponse';
    const seeds = ANSWERS.map(json => encoded({ '@type': `type.googleapis.com/${name}`, ...json }));
    return binary(dice, seeds, obey, isA(FieldError));
  },
  'http1-request': http1Requests,
  'xds-target': names(['xds:///orders:80', 'xds://a/b%2Fc?z=1&y=2', 'xds:a', 'orders'], name =>
    xdstp.canonicalName(listenerNameOf(name, grpc)),
  ),
  'linkerd-target': names([`linkerd:///${ORDERS}`, '[::1]:80', 'Orders.shop.'], canonicalName),
  'transport-header': dice => {
    const type = linkerdWire.root.lookupType('TransportHeader');
    const mutate = createWireMutator(dice);
    const preface = Buffer.from(linkerdWire.HEADER_PREFACE);
    return {
      seeds: [
        { port: 80 },
        { port: 8080, name: 'orders.shop', sessionProtocol: { http2: {} } },
      ].map(header => linkerdWire.encode('TransportHeader', header)),
      mutate: bytes => mutate(type, bytes),
      write(message) {
        const bytes = Buffer.concat([preface, linkerdWire.frame(message).subarray(1)]);
        return dice.oneIn(4) ? mutateBytes(bytes, dice) : bytes;
      },
      parse: parseHeader,
      refusal: isPlain,
    };
  },
  'linkerd-inbound': linkerd('inbound.Server', decodePolicy),
  'linkerd-outbound': linkerd('outbound.OutboundPolicy', bytes =>
    routesOf({ policy: attempt(() => outbound.OutboundPolicy.decode(bytes)) }),
  ),
  'linkerd-profile': linkerd('destination.DestinationProfile', bytes =>
    routesOf({ profile: attempt(() => destination.DestinationProfile.decode(bytes)) }),
  ),
};

module.exports = { TARGETS, TYPES, decode, encoded };
