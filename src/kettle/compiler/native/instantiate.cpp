// A GCC plugin that adds `#pragma kettle instantiate`, the last line of a precompiled header.
//
// GCC puts off the templates that a header's inline functions use until the end of the file, so a
// precompiled header leaves that work to each file that uses it: two seconds for torch's. The
// pragma does it once, as Clang's -fpch-instantiate-templates does. GCC's plugin headers are
// seldom installed, so the four functions are declared here; if one is ever missing, the plugin
// does not load and the header is precompiled without it.

struct cpp_reader;
void instantiate_pending_templates(int retries);
void c_register_pragma(const char* space, const char* name, void (*handler)(cpp_reader*));

extern "C" {
int plugin_is_GPL_compatible;
int get_named_event_id(const char* name, int insert);
void register_callback(const char* plugin, int event, void (*callback)(void*, void*), void* data);

int plugin_init(void*, void*) {
  auto add_pragma = [](void*, void*) {
    c_register_pragma("kettle", "instantiate",
                      [](cpp_reader*) { instantiate_pending_templates(0); });
  };
  register_callback("instantiate", get_named_event_id("PLUGIN_PRAGMAS", 0), add_pragma, nullptr);
  return 0;
}
}
