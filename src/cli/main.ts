#!/usr/bin/env node
// The commands, with their options and help.
import { Command, CommanderError, Option } from 'commander';
import { messageOf, XdsError } from '../util/errors';
import { printable } from '../util/text';
import { VERSION } from '../util/version';
import {
  collect,
  parseDumpUrl,
  parseHeaders,
  parsePort,
  parseTarget,
  parseTargetOrUrl,
  parseTimeout,
  withoutCredentials,
} from './arguments';
import type { ConnectOptions } from './connect';
import type { CallerFlags } from './explain';
import type { ServeOptions } from './serve';
import { Terminal } from './terminal';
import type { ValidateOptions } from './validate';

const FAILURE = 1;
const WRONG_USAGE = 2;
const TARGET = 'a name such as orders, xds:///orders, or linkerd:///host:port';

const terminal = new Terminal();

const examples = (...lines: string[]): string =>
  `\nExample${lines.length > 1 ? 's' : ''}:\n${lines.map(line => `  $ xds-mesh ${line}`).join('\n')}`;

function conclude(isFine: boolean): void {
  if (!isFine) process.exitCode = FAILURE;
}

const skipFilter = (): Option =>
  new Option(
    '--skip-filter <type>',
    "a filter's type to go without, as in the client's `skipFilters`; may be repeated",
  ).argParser(collect);

// Each command loads its own code, so that --help needs neither grpc-js nor the schema.
const program = new Command('xds-mesh')
  .description('Join an xDS service mesh from Node with no sidecar.')
  .version(VERSION)
  .showHelpAfterError('Run "xds-mesh --help" for usage.')
  .configureOutput({
    outputError: (text, write) => write(withoutCredentials(text).replace(/[^\n]+/g, printable)),
  })
  .exitOverride()
  .addHelpText(
    'after',
    examples('demo', 'explain orders --bootstrap bootstrap.json', 'validate envoy.yaml') +
      '\n\nExit codes: 0 fine, 1 broken, 2 wrong usage.',
  );

function connecting(name: string): Command {
  return program
    .command(name)
    .option(
      '--bootstrap <file>',
      'a gRPC or Envoy bootstrap (default: $GRPC_XDS_BOOTSTRAP or $GRPC_XDS_BOOTSTRAP_CONFIG)',
    )
    .addOption(
      new Option(
        '--linkerd',
        'ask Linkerd, as the LINKERD2_PROXY_* variables say (default: for a linkerd:/// target)',
      ).conflicts(['bootstrap', 'skipFilter']),
    )
    .addOption(
      new Option('--timeout <time>', 'how long to wait for an answer, such as 5s or 500ms')
        .argParser(parseTimeout)
        // Longer than the 15 seconds after which a resource counts as missing.
        .default(20_000, '20s'),
    )
    .addOption(skipFilter());
}

connecting('explain')
  .summary('show where a request would go, or the first broken link')
  .description(
    'Walks the chain from the bootstrap to the endpoints. Shows the route that wins, why earlier ' +
      'ones did not, and the clusters and endpoints with their shares. Exits with 1, and says ' +
      'what to check, if a link is broken. For a served port, it shows which filter chain takes ' +
      'a caller, whether its TLS admits them, and which rule decides their request.',
  )
  .argument(
    '<target>',
    `${TARGET}, a URL such as http://orders/items, or a served [IP:]port`,
    parseTargetOrUrl,
  )
  .option('--path <path>', "the request's path")
  .option('--header <name:value>', 'a header of the request; may be repeated', collect)
  .option('--method <method>', 'explain an HTTP request with this method')
  .option('--no-probe', 'open no test connections to endpoints')
  .option('--json', 'print the explanation as JSON')
  .optionsGroup('For a served port (each implies --inbound):')
  .option('--inbound', 'explain a request that comes in to the port')
  .option('--listener <name>', 'the Listener that `serve` was told to follow')
  .option('--source <ip[:port]>', "the caller's address (default: 192.0.2.1)")
  .option('--destination <ip>', 'the address that it dialled, if the port is bound to all')
  .option('--tls', 'it speaks TLS, as the next three imply')
  .option('--identity <name>', 'the URI or DNS name in its certificate')
  .option('--sni <name>', 'the server name that it asks for')
  .option('--alpn <protocol>', 'a protocol that it offers; may be repeated', collect)
  .option('--claims <json>', 'the claims of a well signed token that it carries')
  .option('--tcp', 'it connects to a TCP server, and makes no request')
  .addHelpText(
    'after',
    examples(
      'explain orders --path /shop.Orders/Get --header x-canary:1',
      'explain 8080 --identity spiffe://shop/web --method GET --path /admin',
    ),
  )
  .action(
    async (
      target: string,
      options: ConnectOptions & CallerFlags & { header?: string[] },
      command: Command,
    ) => {
      // The header is not quoted, since it may hold a token.
      const headers =
        parseHeaders(options.header ?? []) ?? command.error('error: --header takes name:value');
      const { callerOf, faultOfRequest, runExplain } =
        require('./explain') as typeof import('./explain');
      const asked = { ...options, headers, caller: callerOf(options) };
      const fault = faultOfRequest(target, asked);
      if (fault) command.error(`error: ${fault}`);
      conclude(await runExplain(target, asked, terminal));
    },
  );

connecting('dump')
  .summary('draw the Listener, Route, Cluster and Endpoint tree')
  .description(
    'Draws what the control plane sends, with versions, ACK state, TTLs and skipped settings. ' +
      'Exits with 1 if any of it is broken, rejected or missing.',
  )
  .argument('[target]', `${TARGET} (default: every Listener)`, parseTarget)
  .addOption(
    new Option('--from <url>', "read a running process's admin handler instead").conflicts([
      'bootstrap',
      'skipFilter',
    ]),
  )
  .option('--json', 'print the dump as JSON')
  .addHelpText(
    'after',
    examples('dump orders --bootstrap bootstrap.json', 'dump --from http://127.0.0.1:9901'),
  )
  .action(
    async (
      target: string | undefined,
      options: ConnectOptions & { from?: string },
      command: Command,
    ) => {
      const from =
        options.from === undefined
          ? undefined
          : (parseDumpUrl(options.from) ??
            command.error(
              'error: --from takes an http or https URL, with any password percent-encoded',
            ));
      const { runDump } = require('./dump') as typeof import('./dump');
      conclude(await runDump(target, { ...options, from }, terminal));
    },
  );

connecting('watch')
  .summary('print what changes, as it changes')
  .description(
    "Prints a target's routes, clusters and endpoints, and then each change, rejection, expiry " +
      'and lost connection, until Ctrl-C. Exits with 1 if no control plane answers in time.',
  )
  .argument('<target>', TARGET, parseTarget)
  .option('--json', 'print each change as a line of JSON')
  .addHelpText('after', examples('watch orders --bootstrap bootstrap.json'))
  .action(async (target: string, options: ConnectOptions) => {
    const { runWatch } = require('./watch') as typeof import('./watch');
    await runWatch(target, options, terminal);
  });

program
  .command('serve')
  .summary('run a development control plane from a file')
  .description(
    'Serves a file of resources on 127.0.0.1, over State of the World and Delta, and reloads it ' +
      "when it changes. Prints a bootstrap, and each client's ACKs and NACKs, until Ctrl-C.",
  )
  .argument('<file>', 'a resource file as for validate, or an Envoy bootstrap')
  .option('--port <port>', 'the port, or 0 for any that is free', parsePort, 18000)
  .option('--delta', 'print a bootstrap that uses Delta xDS')
  .option('--json', 'print each event as a line of JSON')
  .addHelpText('after', examples('serve mesh.yaml'))
  .action(async (file: string, options: ServeOptions) => {
    const { runServe } = require('./serve') as typeof import('./serve');
    await runServe(file, options, terminal);
  });

program
  .command('validate')
  .summary('check bootstraps and resource files, offline')
  .description(
    'Checks gRPC or Envoy bootstraps, and resource files, as a client would read them. Prints ' +
      'errors and skipped settings with their field paths. Opens no connection. Exits with 1 if ' +
      'any file has an error.',
  )
  .argument('<file...>', 'JSON or YAML, or a binary DiscoveryResponse named *.pb')
  .addOption(
    new Option(
      '--profile <name>',
      "whose rules apply, as the client's `profile` (default: envoy, or grpc for a gRPC server's Listener)",
    ).choices(['envoy', 'grpc']),
  )
  .option(
    '--server-template <template>',
    "the bootstrap's server_listener_resource_name_template, which tells a gRPC server's Listener",
  )
  .addOption(skipFilter())
  .option('--json', 'print the findings as JSON')
  .addHelpText('after', examples('validate envoy.yaml clusters.yaml'))
  .action((files: string[], options: ValidateOptions) => {
    const { validateFiles } = require('./validate') as typeof import('./validate');
    conclude(validateFiles(files, options, terminal));
  });

program
  .command('demo')
  .summary('watch an unchanged application join a mesh')
  .description(
    'Starts a control plane and backends on loopback, and runs an ordinary application under ' +
      'xds-mesh/auto, whose two ports require mutual TLS. Real calls then follow a canary, an ' +
      'outage and a TTL. Takes about 20 seconds. Exits with 1 if a call that should succeed fails.',
  )
  .option('--delta', 'use Delta xDS instead of State of the World')
  .option('--ui', 'serve the admin page on loopback, and keep running until Ctrl-C')
  .option('--port <port>', "the page's port (default: any that is free)", parsePort)
  .addHelpText('after', examples('demo --delta', 'demo --ui'))
  .action(async (options: { delta?: boolean; ui?: boolean; port?: number }, command: Command) => {
    const { delta, ui, port } = options;
    const apiType = delta ? 'DELTA_GRPC' : 'GRPC';
    if (ui) {
      const { runDemoUi } = require('./demo/ui') as typeof import('./demo/ui');
      return runDemoUi(apiType, { port: port ?? 0 }, process.stdout);
    }
    if (port !== undefined) command.error('error: --port needs --ui');
    const { runDemo } = require('./demo/demo') as typeof import('./demo/demo');
    await runDemo(apiType, process.stdout);
  });

let wantsJson = false;
program.hook('preAction', (_, command) => void (wantsJson = command.opts().json === true));

// A reader such as `head` may leave early.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (error.code === 'EPIPE') process.exit();
  terminal.note(`xds-mesh: cannot write the output: ${error.message}`);
  process.exit(FAILURE);
});
process.stderr.on('error', () => undefined);

program.parseAsync().catch((error: unknown) => {
  if (error instanceof CommanderError) {
    process.exitCode = error.exitCode === 0 ? 0 : WRONG_USAGE;
    return;
  }
  process.exitCode = FAILURE;
  const message = messageOf(error);
  terminal.note(`xds-mesh: ${message}`);
  if (!wantsJson) return;
  const { code, stage } = error instanceof XdsError ? error : ({} as Partial<XdsError>);
  terminal.json({ error: { code, stage, message } }, { oneLine: true });
});
