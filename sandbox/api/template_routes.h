#pragma once

#include "api/routes.h"

// The control plane's operations on templates, their builds and their tags.
namespace tercet::sandbox {

Reply list_all_templates(const ControlCall& call);
Reply list_templates(const ControlCall& call);
Reply get_template(const ControlCall& call);
Reply check_template_alias(const ControlCall& call);
Reply delete_template(const ControlCall& call);
Reply build_template_from_image(const ControlCall& call);
Reply open_build(const ControlCall& call);
Reply find_upload(const ControlCall& call);
Reply receive_upload(const ControlCall& call);
Reply start_build(const ControlCall& call);
Reply cancel_build(const ControlCall& call);
Reply get_build_status(const ControlCall& call);
Reply list_builds(const ControlCall& call);
Reply list_template_tags(const ControlCall& call);
Reply add_template_tags(const ControlCall& call);
Reply remove_template_tags(const ControlCall& call);

}  // namespace tercet::sandbox
