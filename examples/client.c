/* Runs the device's side of a split bundle against `gcodec serve`, with no Python. It follows docs/protocol.md.
 *
 *   cc -std=c99 -I device examples/client.c -o client -L device -lgcodec -Wl,-rpath,"$PWD/device" -lssl -lcrypto
 *   ./client device server:7447 < cloud.txt
 *
 * It sends one request at a time, with no compression and no fallback. */
#define _POSIX_C_SOURCE 200809L
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>

#include "points.h"

enum { REQUEST = 3, REPLY = 4, ERROR = 5, ALIVE = 6 };
enum { HEADER_BYTES = 52, TEXT_BYTES = 1024, SILENCE_SECONDS = 10 };
enum { AT_KIND = 5, AT_ENCODING = 6, AT_PARTITION = 8, AT_NUMBER = 12, AT_PLAN = 16, AT_SIZE = 32, AT_PAYLOAD_SIZE = 36 };

static void check(gcodec_status status) {
  if (status != GCODEC_OK) fail(gcodec_status_text(status));
}

static void check_tls(int succeeded) {
  if (succeeded) return;
  const char *reason = ERR_reason_error_string(ERR_peek_last_error());
  fail(reason ? reason : "the connection to the edge failed");
}

static const char *inside(const char *folder, const char *name) {
  static char path[4096];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return path;
}

static BIO *connect_to(const char *address, const char *folder) {
  BIO *file = BIO_new_file(inside(folder, "authority.pem"), "r");
  X509 *authority = file ? PEM_read_bio_X509(file, NULL, NULL, NULL) : NULL;
  unsigned char digest[EVP_MAX_MD_SIZE];
  check_tls(authority && X509_digest(authority, EVP_sha256(), digest, NULL));
  char name[40];
  for (int i = 0; i < 16; i++) sprintf(name + 2 * i, "%02x", digest[i]);
  strcpy(name + 32, ".gcodec");

  SSL_CTX *context = SSL_CTX_new(TLS_client_method());
  check_tls(context && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION));
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
  check_tls(X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority));
  check_tls(SSL_CTX_use_certificate_file(context, inside(folder, "credentials.pem"), SSL_FILETYPE_PEM) == 1);
  check_tls(SSL_CTX_use_PrivateKey_file(context, inside(folder, "credentials.pem"), SSL_FILETYPE_PEM) == 1);

  BIO *tcp = BIO_new_connect(address), *link = BIO_new_ssl(context, 1);
  check_tls(tcp && link && BIO_set_conn_mode(tcp, BIO_SOCK_NODELAY) && BIO_do_connect(tcp) == 1);
  struct timeval silence = {SILENCE_SECONDS, 0};
  setsockopt(BIO_get_fd(tcp, NULL), SOL_SOCKET, SO_RCVTIMEO, &silence, sizeof silence);
  setsockopt(BIO_get_fd(tcp, NULL), SOL_SOCKET, SO_SNDTIMEO, &silence, sizeof silence);
  SSL *tls;
  BIO_get_ssl(link, &tls);
  check_tls(SSL_set_tlsext_host_name(tls, name) && SSL_set1_host(tls, name));
  check_tls(BIO_do_handshake(BIO_push(link, tcp)) == 1);
  SSL_CTX_free(context);
  X509_free(authority);
  BIO_free(file);
  return link;
}

static void send_all(BIO *link, const void *data, size_t size) {
  for (size_t done = 0, count; done < size; done += count)
    check_tls(BIO_write_ex(link, (const char *)data + done, size - done, &count));
}

static void receive_all(BIO *link, void *data, size_t size) {
  for (size_t done = 0, count; done < size; done += count)
    check_tls(BIO_read_ex(link, (char *)data + done, size - done, &count));
}

static void put(unsigned char *at, uint32_t value) {
  for (int i = 0; i < 4; i++) at[i] = value >> 8 * i;
}

static uint32_t get(const unsigned char *at) { return at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24; }

/* Has the edge run `partition` on the payload. */
static void visit(BIO *link, const gcodec_plan *plan, uint32_t partition, const gcodec_buffer *payload, gcodec_buffer *reply) {
  unsigned char header[HEADER_BYTES] = {'G', 'C', 'D', 'C', 1, REQUEST};
  put(header + AT_PARTITION, partition);
  put(header + AT_NUMBER, partition);
  for (int i = 0; i < 16; i++) sscanf(plan->id + 2 * i, "%2hhx", header + AT_PLAN + i);
  put(header + AT_SIZE, payload->size);
  put(header + AT_PAYLOAD_SIZE, payload->size);
  send_all(link, header, sizeof header);
  send_all(link, payload->data, payload->size);

  do {
    receive_all(link, header, sizeof header);
    if (memcmp(header, "GCDC\1", 5)) fail("the edge speaks another protocol");
  } while (header[AT_KIND] == ALIVE);
  reply->size = get(header + AT_SIZE);
  if (header[AT_KIND] == ERROR && reply->size <= TEXT_BYTES) {
    char text[TEXT_BYTES + 1] = "";
    receive_all(link, text, reply->size);
    fail(text);
  }
  if (header[AT_KIND] != REPLY || header[AT_ENCODING] || get(header + AT_NUMBER) != partition || reply->size > reply->capacity)
    fail("the edge's reply does not fit the request");
  receive_all(link, reply->data, reply->size);
}

int main(int count, char **arguments) {
  if (count != 3) fail("usage: client DEVICE_FOLDER HOST:PORT < points.txt");
  if (gcodec_abi_version() != GCODEC_ABI_VERSION) fail("the bundle is from another version of gcodec");
  signal(SIGPIPE, SIG_IGN);
  const gcodec_plan *plan = &gcodec_describe()->plans[0];
  gcodec_context *context;
  check(gcodec_create(inside(arguments[1], "weights.bin"), 0, &context));
  gcodec_sample sample = read_points(plan->model);
  gcodec_buffer carry = allocate(plan->carry_bytes), output = allocate(plan->output_bytes), reply = allocate(plan->output_bytes);
  BIO *link = connect_to(arguments[2], arguments[1]);

  check(gcodec_start(context, 0, &sample, &carry, &output));
  for (uint32_t partition = 1; partition < plan->partitions; partition += 2) {
    visit(link, plan, partition, &output, &reply);
    check(gcodec_resume(context, 0, partition + 1, &reply, &carry, &output));
  }
  print_labels(plan->model, &output);

  BIO_free_all(link);
  gcodec_destroy(context);
  free(carry.data);
  free(output.data);
  free(reply.data);
  free((void *)sample.x);
  return 0;
}
